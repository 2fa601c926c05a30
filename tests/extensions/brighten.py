def run(task, region):
    return region.project(region.centre + task.eps)
