"""The native side of a CPU launch, as IR: the thread pool, and each thread's workspace.

A kernel is `void kernel(parameters, frame, workspace, task)`. The frame holds one call's pointers and
numbers. Threads claim task numbers from a shared counter, so the caller never waits for an idle worker.
"""

from __future__ import annotations

from enum import IntEnum

from .ir import I32, I64, POINTER, VOID, Function, Module, Value, Variable

PYTHON_IMPORTS = (
    "PyEval_SaveThread",
    "PyEval_RestoreThread",
    "PyBool_FromLong",
    "PyErr_NoMemory",
    "PyErr_CheckSignals",
)
C_IMPORTS = (
    *("posix_memalign", "free", "madvise", "sched_yield", "clock_gettime", "fegetenv", "fesetenv"),
    *("pthread_getspecific", "pthread_setspecific", "pthread_create", "pthread_detach", "pthread_mutex_lock"),
    *("pthread_mutex_unlock", "pthread_cond_wait", "pthread_cond_signal", "pthread_cond_broadcast"),
)

# A worker spins for long enough to bridge the Python between two calls, and for longer while the others
# are finishing a run: waking it costs the caller a system call, and takes tens of microseconds.
_SPIN_NANOSECONDS, _SPIN_IN_RUN_NANOSECONDS = 100_000, 2_000_000
_HUGE_PAGE = 2 << 20
_SEATS, _ONE_ACTIVE = 0xFFFF, 0x10000


class Job(IntEnum):
    """Byte offsets in the description of a launch, which never changes. The kernel's parameters end it."""

    KERNEL = 0
    TASKS = 8
    THREADS = 16
    RELEASES_GIL = 24
    POLL_EVERY = 32  # the caller looks for signals after this many of its tasks; 0 for never
    OPENMP_PARALLEL = 40  # GOMP_parallel, to borrow its team instead of the pool; else null
    POOL = 48
    # If M is an argument of the launch: its axis in the grid, and the multiple that blocks keep along it.
    ROWS_AXIS = 56
    ROWS_MULTIPLE = 64
    BYTES = 72  # of the whole job
    PARAMETERS = 80


class Pool(IntEnum):
    """Byte offsets in the process's pool. Fields that different threads write are cache lines apart."""

    WORKSPACE_KEY = 0
    WORKSPACE_BYTES = 8  # the most that any job needs, so that only a call's first step can run out
    STATE = 128  # open seats in the low 16 bits, and above them the workers inside the run
    RUN = 136
    OWNED = 256
    WORKERS = 264
    SLEEPERS = 384
    MUTEX = 512
    CONDITION = 640
    SIZE = 768


class _Run(IntEnum):
    """Byte offsets in the state of one launch, on the caller's stack."""

    JOB = 0
    FRAME = 8
    CALLER = 16  # the caller's workspace, which tells it from the other members of an OpenMP team
    PYTHON_THREAD = 24
    INTERRUPTED = 32
    FLOAT_MODES = 64
    NEXT_TASK = 192
    SEATS = 256
    SIZE = 320


def write(module: Module, triple: str, monotonic_clock: int) -> Function:
    """Add the pool to `module`, and return `launch(job, frame)`."""
    return _PoolWriter(module, triple, monotonic_clock).launch


class _PoolWriter:
    def __init__(self, module: Module, triple: str, monotonic_clock: int) -> None:
        self.module, self.triple, self.monotonic_clock = module, triple, monotonic_clock
        self.workspace = self._workspace()
        self.lead, self.help = self._lead(), self._help()
        self.worker, self.team_member = self._worker(), self._team_member()
        self.share = self._share()
        self.launch = self._launch()

    def _workspace(self) -> Function:
        """This thread's scratch block, grown to the pool's size; null if memory ran out."""
        f = self.module.function("workspace", POINTER, result=POINTER)
        (job,) = f.arguments
        pool = (job + Job.POOL).load(POINTER)
        key = (pool + Pool.WORKSPACE_KEY).load(I64)
        size = (pool + Pool.WORKSPACE_BYTES).load(I64) + 64  # the first line records the size
        old = f.call("pthread_getspecific", POINTER, key)
        with f.when(old.differs(0)), f.when(old.load(I64) >= size):
            f.return_(old + 64)
        # On a huge page, a packed block spreads evenly over the sets of a physically indexed cache.
        unit = (size > _HUGE_PAGE // 16).where(_HUGE_PAGE, 4096)
        size = (size + unit - 1) & -unit
        cell = f.stack(8)
        with f.when(f.call("posix_memalign", I32, cell, unit, size).differs(0)):
            f.return_(0)
        new = cell.load(POINTER)
        with f.when(f.call("pthread_setspecific", I32, key, new).differs(0)):
            f.call("free", VOID, new)
            f.return_(0)
        f.call("free", VOID, old)
        if "linux" in self.triple:
            with f.when(unit.equals(_HUGE_PAGE)):
                f.call("madvise", I32, new, size, f.constant(I32, 14))  # MADV_HUGEPAGE
        new.store(size)
        f.return_(new + 64)
        return f

    def _own_block(self, f: Function, run: Value) -> Value:
        pool = ((run + _Run.JOB).load(POINTER) + Job.POOL).load(POINTER)
        return f.call("pthread_getspecific", POINTER, (pool + Pool.WORKSPACE_KEY).load(I64))

    def _run_next_task(self, f: Function, run: Value, workspace: Value) -> Value:
        """Runs the next task, and returns whether there was one."""
        job = (run + _Run.JOB).load(POINTER)
        task = (run + _Run.NEXT_TASK).atomic("add", 1)
        found = task < (job + Job.TASKS).load(I64)
        with f.when(found):
            kernel, frame = (job + Job.KERNEL).load(POINTER), (run + _Run.FRAME).load(POINTER)
            f.call(kernel, VOID, job + Job.PARAMETERS, frame, workspace, task)
        return found

    def _lead(self) -> Function:
        """The caller's share of a run. Between tasks it lets Python handle signals such as Ctrl-C."""
        f = self.module.function("lead", POINTER)
        (run,) = f.arguments
        job = (run + _Run.JOB).load(POINTER)
        workspace, done = Variable((run + _Run.CALLER).load(POINTER)), Variable(f.index(0))
        with f.loop() as leave_if:
            leave_if(~self._run_next_task(f, run, workspace.value))
            done.value += 1
            with f.when(done.value.equals((job + Job.POLL_EVERY).load(I64))):
                done.value = f.index(0)
                f.call("PyEval_RestoreThread", VOID, (run + _Run.PYTHON_THREAD).load(POINTER))
                raised = f.call("PyErr_CheckSignals", I32).differs(0)
                f.call("PyEval_SaveThread", POINTER)
                with f.when(raised):
                    (run + _Run.NEXT_TASK).atomic("xchg", (job + Job.TASKS).load(I64))
                    (run + _Run.INTERRUPTED).store(f.index(1))
                workspace.value = self._own_block(f, run) + 64  # a handler's own call may have moved it
        return f

    def _help(self) -> Function:
        """Runs tasks on another thread, in the caller's rounding modes. With no workspace it runs none."""
        f = self.module.function("help", POINTER)
        (run,) = f.arguments
        workspace = f.call(self.workspace, POINTER, (run + _Run.JOB).load(POINTER))
        with f.when(workspace.differs(0)):
            own_modes = f.stack(128)
            f.call("fegetenv", I32, own_modes)
            f.call("fesetenv", I32, run + _Run.FLOAT_MODES)
            with f.loop() as leave_if:
                leave_if(~self._run_next_task(f, run, workspace))
            f.call("fesetenv", I32, own_modes)
        return f

    def _team_member(self) -> Function:
        f = self.module.function("team_member", POINTER)
        (run,) = f.arguments
        for is_caller in f.either((self._own_block(f, run) + 64).equals((run + _Run.CALLER).load(POINTER))):
            if is_caller:
                f.call(self.lead, VOID, run)
            else:
                with f.when((run + _Run.SEATS).atomic("add", -1) > 0):
                    f.call(self.help, VOID, run)
        return f

    def _worker(self) -> Function:
        f = self.module.function("worker", POINTER, result=POINTER)
        (pool,) = f.arguments
        state = pool + Pool.STATE
        idle_since, worked_at = Variable(self._now(f)), Variable(f.index(0))
        with f.loop():
            seen = state.atomic_load()
            for has_seat in f.either((seen & _SEATS).differs(0)):
                if has_seat:
                    with f.when(state.exchange_if(seen, seen - 1 + _ONE_ACTIVE)):
                        f.call(self.help, VOID, (pool + Pool.RUN).load(POINTER))
                        state.atomic("add", -_ONE_ACTIVE)
                        idle_since.value = worked_at.value = self._now(f)
                else:
                    self._pause(f)
                    now = self._now(f)
                    in_run = (pool + Pool.OWNED).atomic_load().differs(0)
                    with f.when(in_run & (now - worked_at.value < _SPIN_IN_RUN_NANOSECONDS)):
                        with f.when(now - worked_at.value > _SPIN_NANOSECONDS):
                            f.call("sched_yield", I32)  # another thread of the run may need this core
                        idle_since.value = now
                    with f.when(now - idle_since.value > _SPIN_NANOSECONDS):
                        self._sleep(f, pool)
                        idle_since.value = self._now(f)
        return f

    def _sleep(self, f: Function, pool: Value) -> None:
        # Announce first and look second, while the caller does the reverse: one of them sees the other.
        f.call("pthread_mutex_lock", I32, pool + Pool.MUTEX)
        (pool + Pool.SLEEPERS).atomic("add", 1)
        with f.when(((pool + Pool.STATE).atomic_load() & _SEATS).equals(0)):
            f.call("pthread_cond_wait", I32, pool + Pool.CONDITION, pool + Pool.MUTEX)
        (pool + Pool.SLEEPERS).atomic("add", -1)
        f.call("pthread_mutex_unlock", I32, pool + Pool.MUTEX)

    def _share(self) -> Function:
        """Offer `seats` to the pool's workers, work, and wait for those who took one."""
        f = self.module.function("share", POINTER, POINTER, I64)
        run, pool, seats = f.arguments
        state, workers = pool + Pool.STATE, pool + Pool.WORKERS
        thread = f.stack(8)
        for _ in f.range(workers.load(I64), seats):
            null = f.constant(POINTER, 0)
            with f.when(
                f.call("pthread_create", I32, thread, null, f.address_of(self.worker), pool).equals(0)
            ):
                f.call("pthread_detach", I32, thread.load(POINTER))
                workers.store(workers.load(I64) + 1)
        (pool + Pool.RUN).store(run)
        state.atomic("xchg", seats)
        sleepers = (pool + Pool.SLEEPERS).atomic_load()
        wanted = (seats - (workers.load(I64) - sleepers)).at_most(sleepers)
        with f.when(wanted > 0):
            f.call("pthread_mutex_lock", I32, pool + Pool.MUTEX)
            f.call("pthread_mutex_unlock", I32, pool + Pool.MUTEX)
            for everyone in f.either(wanted.equals(sleepers)):
                if everyone:
                    f.call("pthread_cond_broadcast", I32, pool + Pool.CONDITION)
                else:
                    for _ in f.range(wanted):
                        f.call("pthread_cond_signal", I32, pool + Pool.CONDITION)
        f.call(self.lead, VOID, run)
        state.atomic("and", ~_SEATS)
        spins = Variable(f.index(0))
        with f.loop() as leave_if:
            leave_if(state.atomic_load().equals(0))
            self._pause(f)
            spins.value += 1
            with f.when((spins.value % 256).equals(0)):  # the worker may be waiting for this very core
                f.call("sched_yield", I32)
        return f

    def _launch(self) -> Function:
        """Run a job with the GIL held on entry. Returns a Python object, or null with an exception set."""
        f = self.module.function("launch", POINTER, POINTER, result=POINTER)
        job, frame = f.arguments
        workspace = f.call(self.workspace, POINTER, job)
        with f.when(workspace.equals(0)):
            f.return_(f.call("PyErr_NoMemory", POINTER))
        with f.when((job + Job.RELEASES_GIL).load(I64).equals(0)):
            for task in f.range((job + Job.TASKS).load(I64)):
                f.call((job + Job.KERNEL).load(POINTER), VOID, job + Job.PARAMETERS, frame, workspace, task)
            f.return_(f.call("PyBool_FromLong", POINTER, 1))

        run, seats = f.stack(_Run.SIZE), (job + Job.THREADS).load(I64) - 1
        python_thread = f.call("PyEval_SaveThread", POINTER)
        initial = {
            _Run.JOB: job,
            _Run.FRAME: frame,
            _Run.CALLER: workspace,
            _Run.PYTHON_THREAD: python_thread,
        }
        initial |= {_Run.INTERRUPTED: f.index(0), _Run.NEXT_TASK: f.index(0), _Run.SEATS: seats}
        for field, value in initial.items():
            (run + field).store(value)
        shared = Variable(f.index(0))
        with f.when(seats > 0):
            f.call("fegetenv", I32, run + _Run.FLOAT_MODES)
            parallel, pool = (job + Job.OPENMP_PARALLEL).load(POINTER), (job + Job.POOL).load(POINTER)
            for borrowed in f.either(parallel.differs(0)):
                if borrowed:
                    # Always the default team: for any other size libgomp ends and starts threads.
                    zero = f.constant(I32, 0)
                    f.call(parallel, VOID, f.address_of(self.team_member), run, zero, zero)
                    shared.value += 1
                else:
                    with f.when((pool + Pool.OWNED).exchange_if(0, 1)):  # a second caller works alone
                        f.call(self.share, VOID, run, pool, seats)
                        (pool + Pool.OWNED).atomic("xchg", 0)
                        shared.value += 1
        with f.when(shared.value.equals(0)):
            f.call(self.lead, VOID, run)
        f.call("PyEval_RestoreThread", VOID, python_thread)
        with f.when((run + _Run.INTERRUPTED).load(I64).differs(0)):
            f.return_(0)
        f.return_(f.call("PyBool_FromLong", POINTER, 1))
        return f

    def _now(self, f: Function) -> Value:
        time = f.stack(16)
        f.call("clock_gettime", I32, f.constant(I32, self.monotonic_clock), time)
        return time.load(I64) * 10**9 + (time + 8).load(I64)

    def _pause(self, f: Function) -> None:
        for _ in range(4):
            if self.triple.startswith("x86_64"):
                f.call("llvm.x86.sse2.pause")
            elif self.triple.startswith(("aarch64", "arm64")):
                f.call("llvm.aarch64.hint", VOID, f.constant(I32, 1))  # yield
