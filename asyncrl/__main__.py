from asyncrl.cli.main import main

main()
