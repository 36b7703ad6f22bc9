export PYTHONPATH=$PWD/src PYTHONUNBUFFERED=1 ANYGEMM_CACHE_DIR=/tmp/cache COLUMNS=170
t() { echo "== $1 at $SECONDS"; }
(timeout -s INT 300 python3 -m anygemm bench --device cpu --group call autograd fresh sweep --json $OUT/cpu.json > $OUT/cpu.log 2>&1) &
timeout 80 python3 -m pytest -p no:benchmark -q -n 13 -m gpu --tb=short tests/training/{test_routes,test_accelerate,test_autograd,test_drop_in,test_int8}.py tests/test_ranges.py tests/test_shortcuts.py tests/load/{test_launcher,test_tensors,test_streams,test_library_bias}.py tests/conformance/{test_streams,test_arrays}.py tests/frameworks/test_on_one_gpu.py > $OUT/tests.log 2>&1
tail -15 $OUT/tests.log; t tests
timeout -s INT 110 python3 -m anygemm bench --device cuda --group call fresh autograd cupy --model block-clock bert-1 bert-64 bert-tuning llama-prompts llama-generate 2>&1 | tee $OUT/host.log; t host
timeout 25 python3 .jobs/layers.py cuda 2>&1 | tee -a $OUT/host.log; t layers
timeout -s INT $((365-SECONDS)) python3 -m anygemm bench --device cuda --group sweep --json $OUT/sweep.json > $OUT/sweep.log 2>&1; tail -4 $OUT/sweep.log; t sweep
kill -INT $(jobs -p) 2>/dev/null; tail -3 $OUT/cpu.log; sleep 1
