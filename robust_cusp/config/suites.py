"""From a list of threats to the options of each one's review."""

from robust_cusp.config.options import Options, flag_of
from robust_cusp.config.requests import read_request
from robust_cusp.errors import InputError, unknown_name

_ONLY_A_THREATS = ("norm", "eps", "points", "target", "mask", "max_target_rate", "attacks", "replay")
_A_THREATS = (*_ONLY_A_THREATS, "fail_under", "max_undetected", "effort", "steps", "queries")


def threat_requests(options: Options) -> dict[str, Options]:
    """By the name of its folder. All are checked before any runs."""
    for name in options.given(*_ONLY_A_THREATS):
        raise InputError(f"With [[threats]], each has its own {name}. Move {flag_of(name)} into their tables.")
    if isinstance(options.fail_under, tuple):
        raise InputError("Beside [[threats]], --fail-under is one share, of the images that survive them all.")
    shared = {
        name: options.as_typed(name) for name in options.given() if name not in ("threats", "fail_under", "config")
    }
    requests = {}
    for number, own in enumerate(options.threats or (), 1):
        try:
            for key in own.keys() - set(_A_THREATS):
                raise unknown_name("key", key, _A_THREATS)
            request = read_request("review", shared | own)
        except InputError as error:
            raise InputError(f"In threat {number}: {error}") from error
        requests[f"{number}-{request.norm or 'linf'}"] = request
    if options.fail_under is not None and all(request.target is not None for request in requests.values()):
        raise InputError("Every threat has a target, so accuracy is not the question. Give them max-target-rate.")
    return requests
