from typer.testing import CliRunner

from launch.app import make_app

app = make_app()


def anyrank(*words, status=0):
    """Runs a command in this process, and checks its status."""
    result = CliRunner().invoke(app, [str(word) for word in words], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result
