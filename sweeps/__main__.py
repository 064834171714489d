from scalesweep.sweeps.cli import main

main()
