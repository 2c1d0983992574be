from pyrep.cli import main

main()
