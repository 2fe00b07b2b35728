from clmlc.cli import main

main()
