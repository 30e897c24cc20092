"""`python -m kimi_launch`."""

from kimi_launch.orchestrator.cli import main

if __name__ == "__main__":
    main()
