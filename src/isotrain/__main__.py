from isotrain.cli.main import main

main()
