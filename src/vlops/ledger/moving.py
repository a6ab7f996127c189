"""Moving a project's own ledger to a database that a team shares."""

from vlops.core.errors import UsageError
from vlops.core.project import Project
from vlops.ledger.chain import MOVED_FILE, OWN_FILE, Entry, Ledger, ledger_url


def move_ledger(project: Project) -> Entry:
    """Copy the entries to $VLOPS_LEDGER and retire the file. Returns the last entry moved."""
    own, moved = project.state / OWN_FILE, project.state / MOVED_FILE
    if (url := ledger_url(project)) == f"sqlite:///{own}":
        raise UsageError("Set $VLOPS_LEDGER to the new database: postgresql://USER@HOST/NAME.")
    file = own if own.exists() else moved
    if not file.exists():
        raise UsageError(f"There is no {own} to move. A new ledger starts by itself.")
    source = Ledger(f"sqlite:///{file}")
    with source.locked():
        Ledger(url).take_over(source)
        head = source.entries()[-1]
        file.rename(moved)
    return head
