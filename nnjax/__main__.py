from nnjax.cli import app

app(prog_name="nnjax")
