from launch.commands import main

main()
