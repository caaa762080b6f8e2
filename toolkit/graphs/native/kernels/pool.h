// Threads that take parts of an instruction.
//
// OpenMP waits for every thread of a team, which on a busy machine stalls it for a time slice at each
// instruction. Here the caller takes back any part that a helper has not begun.

#include <pthread.h>
#include <sched.h>
#include <signal.h>

constexpr int MOST_THREADS = 64;
constexpr int PAUSES = 2000, YIELDS = 1000;  // about half a millisecond, which spans the gap between updates

struct Task {
    void (*run)(const void *job, int part, int parts);
    const void *job;
    int parts;
};

enum State { IDLE, ASKED, WORKING };
struct alignas(128) Helper {
    int state, is_asleep, part;
    Task task;
    pthread_mutex_t mutex;
    pthread_cond_t wake;
};

static Helper helpers[MOST_THREADS - 1];
static int started;
static bool is_pool_taken;

INLINE int shared_value(const int &shared) { return __atomic_load_n(&shared, __ATOMIC_SEQ_CST); }
INLINE void set_shared(int &shared, int value) { __atomic_store_n(&shared, value, __ATOMIC_SEQ_CST); }
INLINE bool change(int &shared, int from, int to) {
    return __atomic_compare_exchange_n(&shared, &from, to, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
}

INLINE void wait_a_little(i64 tries) {
    if (tries >= PAUSES) sched_yield();
#ifdef __SSE__
    __builtin_ia32_pause();
#endif
}

// The averages of a dead unit's gradients decay into subnormal numbers, which are a hundred times slower.
struct WithoutSubnormals {
#ifdef __SSE__
    const unsigned before = __builtin_ia32_stmxcsr();
    WithoutSubnormals() { __builtin_ia32_ldmxcsr(before | 0x8040); }
    ~WithoutSubnormals() { __builtin_ia32_ldmxcsr(before); }
#endif
};

static void *help(void *given) {
    Helper &self = *(Helper *)given;
    WithoutSubnormals mode;
    for (i64 tries = 0;; tries++)
        if (shared_value(self.state) == ASKED && change(self.state, ASKED, WORKING)) {
            self.task.run(self.task.job, self.part, self.task.parts);
            set_shared(self.state, IDLE);
            tries = 0;
        } else if (tries < PAUSES + YIELDS)
            wait_a_little(tries);
        else {
            pthread_mutex_lock(&self.mutex);
            set_shared(self.is_asleep, true);
            if (shared_value(self.state) != ASKED) pthread_cond_wait(&self.wake, &self.mutex);
            set_shared(self.is_asleep, false);
            pthread_mutex_unlock(&self.mutex);
            tries = 0;
        }
}

static void start_helpers(int count) {
    static const int forgets_them_in_a_fork =
        pthread_atfork(nullptr, nullptr, [] { started = 0, is_pool_taken = false; });
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &before);  // signals are for Python's threads
    for (pthread_t thread; started < count; started++) {
        helpers[started] = {
            IDLE, false, started + 1, {}, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};
        if (pthread_create(&thread, nullptr, help, &helpers[started])) break;
        pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

// The pool, if no other caller has it. `threads` counts the caller.
struct Team {
    int threads = 1;
    const bool has_pool;

    Team(int wanted) : has_pool(wanted > 1 && !__atomic_test_and_set(&is_pool_taken, __ATOMIC_ACQUIRE)) {
        if (!has_pool) return;
        wanted = smaller(wanted, MOST_THREADS);
        if (started < wanted - 1) start_helpers(wanted - 1);
        threads = smaller(wanted, started + 1);
    }
    ~Team() {
        if (has_pool) __atomic_clear(&is_pool_taken, __ATOMIC_RELEASE);
    }

    // A part goes to the same thread each time, whose cache holds what that part last wrote.
    void share(const Task &task) const {
        Helper *const end = helpers + task.parts - 1;
        for (Helper *helper = helpers; helper < end; helper++) {
            helper->task = task;
            set_shared(helper->state, ASKED);
            if (shared_value(helper->is_asleep) && change(helper->is_asleep, true, false)) {
                pthread_mutex_lock(&helper->mutex);
                pthread_mutex_unlock(&helper->mutex);
                pthread_cond_signal(&helper->wake);
            }
        }
        task.run(task.job, 0, task.parts);
        for (Helper *helper = helpers; helper < end; helper++)
            if (change(helper->state, ASKED, IDLE)) task.run(task.job, helper->part, task.parts);
        for (Helper *helper = helpers; helper < end; helper++)
            for (i64 tries = 0; shared_value(helper->state) != IDLE; tries++) wait_a_little(tries);
    }
};
