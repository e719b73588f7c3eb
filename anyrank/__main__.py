"""The `anyrank` command, which is `python -m launch` once it is sure whose `launch` that is."""

from anyrank.names import exit_if_hidden


def main() -> None:
    exit_if_hidden("common", "launch", "trainers")
    from launch import app

    app.main()


if __name__ == "__main__":
    main()
