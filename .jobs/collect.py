"""collect.py seed seconds out: every kind of CPU kernel and the peer, on the sweep's problems"""
import sys,re,time,os,json,statistics
os.environ.update({f"{x}_NUM_THREADS":"1" for x in ("OMP","OPENBLAS","MKL","ANYGEMM")})
from anygemm._cli.operands import operand_sets
from anygemm._cli.bench import contenders, timing, measure, sweep
from anygemm._engines import cpu
cpu._MAX_ALGORITHMS=40
timing._HOPELESS=1e9
def race(c):
    sets=operand_sets(c,"cpu",min(300,measure._set_count(c,"cpu",timing.SWEEP)))
    _,p=contenders.ours(c,sets[0]); cs={}; kinds=set()
    for a in p.algorithms:
        kind=re.sub(r",kc=\d+","",a)
        if kind not in kinds and len(cs)<4: kinds.add(kind); cs[a]=contenders.ours(c,sets[0],a)[0]
    for x in contenders.peers(c,"cpu",False,True): cs[x.name]=x
    es={}
    for n,x in cs.items():
        try:
            e=timing.Entry(x.function,[x.prepare(*o) for o in sets]); t=time.perf_counter(); e.function(*e.arguments[0])
            if n.startswith("cpu:") or time.perf_counter()-t<.03: es[n]=e
        except (RuntimeError,TypeError): pass
    pace=timing.SWEEP._replace(rounds=9,host_seconds=.1,warm_seconds=.003,sample_seconds=.0005)
    return dict(zip(es,(statistics.median(x.seconds) for x in timing.race_on_host(list(es.values()),1,pace))))
seed,end=int(sys.argv[1]),time.time()+float(sys.argv[2])
with open(sys.argv[3],"a",buffering=1) as f:
  while True:
    for c in sweep.draw("cpu",seed):
        if time.time()>end: sys.exit()
        if c.dtype in ("float32","float64","bfloat16","float16","int8","complex64","complex128") and min(c.m,c.n,c.k)<=48 and c.operations<2e8:
            f.write(json.dumps([c._asdict(),race(c)])+"\n")
    seed+=1
