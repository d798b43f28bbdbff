"""The `cubek-tune` command."""

from cubek.cli import app
from cubek.cli.candidates import candidates_command
from cubek.cli.capture import capture_command
from cubek.cli.devices import devices_command
from cubek.cli.diff import diff_command
from cubek.cli.execute import TAKES_A_COMMAND, exec_command
from cubek.cli.export import export_command
from cubek.cli.fleet import rollback_command, serve_command, worker_command
from cubek.cli.merge import merge_command
from cubek.cli.problems import problems_command
from cubek.cli.report import report_command
from cubek.cli.show import show_command
from cubek.cli.sweep import sweep_command
from cubek.cli.verify import verify_command

cli = app.new_app("Find the fastest kernel for each of your problems, and keep the winners.")
cli.command("sweep")(sweep_command)
cli.command("capture", context_settings=TAKES_A_COMMAND)(capture_command)
cli.command("exec", context_settings=TAKES_A_COMMAND)(exec_command)
cli.command("export")(export_command)
cli.command("show")(show_command)
cli.command("report")(report_command)
cli.command("verify")(verify_command)
cli.command("merge")(merge_command)
cli.command("diff")(diff_command)
cli.command("serve")(serve_command)
cli.command("worker")(worker_command)
cli.command("rollback")(rollback_command)
cli.command("problems")(problems_command)
cli.command("candidates")(candidates_command)
cli.command("devices")(devices_command)


def main() -> None:
    app.run(cli)


if __name__ == "__main__":
    main()
