"""q.py 'label'...: every algorithm and the peer, least of several runs"""
import sys,re,time,os,itertools
os.environ.update({f"{x}_NUM_THREADS":"1" for x in ("OMP","OPENBLAS","MKL","ANYGEMM")})
from anygemm._cli.case import Case
from anygemm._cli.operands import operand_sets
from anygemm._cli.bench import contenders, timing, measure
from anygemm._engines import cpu
import statistics
def parse(l):
    m=re.match(r"(?:(\d+) of )?(\d+)x(\d+)x(\d+) (\w\w) (\w+)",l)
    return Case(int(m[2]),int(m[3]),int(m[4]),m[6],m[5],int(m[1] or 1))
def race(c, top=4):
    sets=operand_sets(c,"cpu",measure._set_count(c,"cpu",timing.SWEEP))
    _,p=contenders.ours(c,sets[0])
    cs={"*"+p.algorithm[4:]:_}
    for a in p.algorithms[1:top]:
        if not any(a.rsplit(",kc",1)[0][4:]+a[-2:].strip("0123456789")==n.lstrip("*").rsplit(",kc",1)[0]+n[-2:].strip("0123456789") for n in cs): cs[a[4:]]=contenders.ours(c,sets[0],a)[0]
    ours=len(cs)
    for x in contenders.peers(c,"cpu",False,True): cs[x.name]=x
    es={}
    for n,x in cs.items():
        try:
            e=timing.Entry(x.function,[x.prepare(*o) for o in sets]); e.function(*e.arguments[0]); es[n]=e
        except (RuntimeError,TypeError): pass
    timing._HOPELESS=6
    t=dict(zip(es,(statistics.median(x.seconds) for x in timing.race_on_host(list(es.values()),1,timing.SWEEP._replace(rounds=15,host_seconds=.25)))))
    v=list(t.items()); peer=min(v[ours:],key=lambda x:x[1])
    print(f"{peer[1]/v[0][1]:.2f} {c.label}: peer {peer[1]*1e6:.1f} |", "; ".join(f"{n.replace('blocked,unit=','')} {s*1e6:.1f}" for n,s in v[:ours]),flush=True)
if __name__=="__main__":
  for l in (sys.argv[1:] or sys.stdin): race(parse(l))
