export PYTHONPATH=$PWD/src PYTHONUNBUFFERED=1 ANYGEMM_CACHE_DIR=/tmp/cache COLUMNS=170
t() { echo "== $1 at $SECONDS"; }
timeout 40 python3 -m pytest -p no:benchmark -q -n 12 -m gpu --tb=short tests/training/test_routes.py tests/test_ranges.py tests/test_shortcuts.py tests/load/test_streams.py tests/cuda_engines/test_{products,runtime}.py > $OUT/tests.log 2>&1
tail -8 $OUT/tests.log; t tests
for i in 1 2 3 4; do timeout 125 python3 .jobs/collect.py ${i}00 110 $OUT/xeon.jsonl & done
(python3 .jobs/q.py < .jobs/mv.txt; cd .jobs; python3 -c "
import q
from anygemm._engines.cpu.blocked import blocking
blocking._SHORT_ROW_BYTES=0; print('spread')
for l in open('mv.txt'): q.race(q.parse(l))") > $OUT/mv.log 2>&1 &
timeout 65 python3 .jobs/host.py cuda fresh block tuning prompts > $OUT/host.log 2>&1; t host
timeout -s INT 45 python3 -m anygemm bench --device cuda --group sweep --seed 1 --json $OUT/s1.json > /tmp/sweep.log 2>&1; tail -1 /tmp/sweep.log; grep FAILED /tmp/sweep.log; t sweep
timeout -s INT 55 python3 .jobs/worst.py cuda 0.87 $OUT/worst.json .jobs/s0.json $OUT/s1.json > /tmp/w.log 2>&1; tail -2 /tmp/w.log; t worst
