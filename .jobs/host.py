import copy, sys, time, statistics as st, cProfile, pstats, io, random, traceback, os
os.environ["OMP_NUM_THREADS"]="1"
import torch, anygemm
from anygemm.torch import accelerate, _linear
from anygemm.torch._layers import costs
from anygemm._api.matmul import forget_prepared_calls
from anygemm._cli.bench import models, outcome, workloads
dev = sys.argv[1]; gpu = dev == "cuda"
sync = torch.cuda.synchronize if gpu else lambda: None
M = models.MODELS["cuda"]; now = time.perf_counter
def prof(f, n=22, key="tottime"):
    p = cProfile.Profile(); p.runcall(f); s = io.StringIO()
    pstats.Stats(p, stream=s).strip_dirs().sort_stats(key).print_stats(n)
    print("\n".join(l[:130] for l in s.getvalue().splitlines() if l.strip()), flush=True)
def fresh():
    k = 4096 if gpu else 16
    a, b = torch.randn(1024, k, device=dev).bfloat16(), torch.randn(k, k, device=dev).bfloat16().T
    for m in range(1024, 0, -1):
        if m % 3 == 1 or m <= 16 or m == 1024: anygemm.matmul(a[:m], b)
    sync(); rows = []
    for m in range(18, 1024, 3):
        x = a[:m]; t = now(); anygemm.matmul(x, b); t1 = now(); anygemm.matmul(x, b); t2=now(); torch.mm(x, b); t3 = now(); sync(); rows.append((m, t1 - t, t2 - t1, t3 - t2))
    for i in range(0, len(rows), 42):
        part = rows[i:i + 42]; print(part[0][0], anygemm.plan(a[:part[21][0]], b).algorithm, [round(st.median(r[j] for r in part) * 1e6) for j in (1, 2, 3)])
    xs = [a[:m] for m in range(20, 1024, 3)]
    prof(lambda: [(anygemm.matmul(x, b), sync()) and 0 for x in xs], 32)
def block():
    w = workloads.block(dev, "bfloat16", 8192 if gpu else 8, 1024 if gpu else 8); ours = accelerate(copy.deepcopy(w.model)); x = w.timed()
    for threads in (True, False):
      with torch.autograd.set_multithreading_enabled(threads):
        r = {ours: [], w.model: []}
        for i in range(24):
            for m in r:
                sync(); t = now()
                for _ in range(10): w.step(m, *x)
                t1 = now(); sync(); r[m].append((t1 - t, now() - t))
        print("threads", threads, "ours, eager: host, clock", [[round(st.median(x[j] for x in v[2:]) * 1e5) for j in (0, 1)] for v in r.values()], flush=True)
    with torch.autograd.set_multithreading_enabled(False): prof(lambda: [w.step(ours, *x) and 0 for _ in range(100)], 14)
def tuning():
    rule = costs.repays
    total = lambda e: sum(x.seconds for x in e)
    variants = {"rule": rule, "two or 100": lambda e, f, t, th: rule(e, f, t, th) and (len(e) > 1 or total(e) > 1e-4), "none": lambda *a: False}
    w = workloads.bert_fine_tuning(dev, "bfloat16", 16, 128) if gpu else workloads.bert_fine_tuning(dev, "float32", 1, 8, num_hidden_layers=1, vocab_size=10)
    for name, v in variants.items():
        costs.repays = v; forget_prepared_calls(); _linear._declined.clear()
        r = models.measure(M["bert-tuning"]._replace(work=lambda d: w), outcome.Settings(dev, rounds=45 if gpu else 2)); print(name, r.ratio, r.seconds, flush=True)
    costs.repays = rule; forget_prepared_calls(); _linear._declined.clear()
def prompts():
    w = M["llama-prompts"].work(dev) if gpu else workloads.llama_prompts(dev, "float32", 512, models._llama(32, 64, 1, 2, 2, 64))
    ours = accelerate(copy.deepcopy(w.model))
    for m in (ours, w.model):
        for x in w.warm_up: w.step(m, *x)
    for i in range(14):
        row = []
        for m in random.sample([ours, w.model], 2):
            x = w.timed(); ts = []
            for mm in (m, ours if m is not ours else w.model, m):
                sync(); t = now(); w.step(mm, *x); sync(); ts.append(f"{'A' if mm is ours else 'e'}{(now() - t) * 1e3:.1f}")
            row.append(f"{x[0].shape[1]}: {' '.join(ts)}")
        print(" | ".join(row))
    xs = [w.timed() for _ in range(10)]
    for x in xs: w.step(w.model, *x)
    p = cProfile.Profile(); p.runcall(lambda: [w.step(ours, *x) and 0 for x in xs]); s = io.StringIO()
    pstats.Stats(p, stream=s).sort_stats("cumtime").print_stats("anygemm", 48)
    print("\n".join(l[:46] + l.rpartition("/")[2] for l in s.getvalue().splitlines() if "anygemm" in l))
for f in sys.argv[2:]:
    print("##", f, flush=True)
    try: globals()[f]()
    except Exception: traceback.print_exc()
