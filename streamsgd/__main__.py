from streamsgd.cli import main

main()
