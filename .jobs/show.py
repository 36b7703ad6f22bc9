import json, sys
for d in json.load(open(sys.argv[1]))["devices"].values():
  for c in sorted(d["groups"]["sweep"]["cases"], key=lambda c:c["ratio"] or 9):
    if not c["ratio"]: continue
    a=sorted(c["algorithm_seconds"].items(), key=lambda x:x[1])[:3]
    print(f'{c["ratio"]:.2f} {c["label"]}: {c["seconds"]*1e6:.1f} vs {c["peer"]} {c["peer_seconds"][c["peer"]]*1e6:.1f} [{c["algorithm"].split(":")[1]}] |', "; ".join(f'{n.replace("cpu:","")} {s*1e6:.1f}' for n,s in a))
