"""worst.py device limit out.json in.json...: race every algorithm on the cases below the limit"""
import json, sys
from anygemm._cli import terminal
from anygemm._cli.bench import command, groups, report, outcome
from anygemm._cli.case import Case
device, limit, out, *files = sys.argv[1:]
cases = []
for f in files:
    for c in json.load(open(f))["devices"][device]["groups"]["sweep"]["cases"]:
        if c["ratio"] and c["ratio"] < float(limit) and c["dtype"] != "bool":
            cases.append(Case(**{k: c[k] for k in Case._fields}))
con = terminal.console(); rep = report.Report(con)
try:
    with terminal.progress_bar(con) as p:
        command._run_device(outcome.Settings(device, against_tuned=True), {"sweep": groups.GROUPS[device]["sweep"]._replace(cases=tuple(cases))}, [], rep, p)
finally:
    json.dump(rep.record, open(out, "w"))
