from dar.cli import main

main()
