from robust_cusp.cli.app import main

main()
