from npu_kit.cli import main

main()
