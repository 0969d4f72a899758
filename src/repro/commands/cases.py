"""`repro list` and `repro new`."""

from argparse import Namespace

from repro.commands import AddParser


def register(add: AddParser) -> None:
    parser = add("list", help="list the cases, or one case's parameters")
    parser.add_argument("case", nargs="?", metavar="CASE")
    parser.set_defaults(act=list_cases)

    parser = add("new", help="write a working notebook to start a new case from")
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("--from", dest="source", metavar="CASE", help="copy this case, to edit it")
    parser.set_defaults(act=new_case)


def list_cases(options: Namespace) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    from repro.runner.cases import find_notebook, notebook_paths, read_notebook

    console = Console(markup=False, highlight=False)
    if options.case:
        notebook = find_notebook(options.case)
        console.print(notebook.case.title, style="bold")
        console.print(f"{notebook.case.thread} {notebook.case.url}\n")
        table = Table(Column("Parameter", no_wrap=True), "Type", "Default", "Meaning", box=None)
        for one in notebook.parameters.values():
            kind = one.kind_text.removeprefix("Literal[").replace("']", "").replace("'", "")
            table.add_row(one.name, kind, repr(one.default), one.help)
    else:
        table = Table(Column("Case", no_wrap=True), "Question", box=None)
        for name, path in notebook_paths().items():
            table.add_row(name, read_notebook(path).case.title)
    console.print(table)


def new_case(options: Namespace) -> None:
    from repro.runner.new import new_notebook

    path = new_notebook(options.name, options.source)
    print(f"Wrote {path}. Open it in JupyterLab, or try: repro run {path} --size smoke")
