from nerp.cli import main

main()
