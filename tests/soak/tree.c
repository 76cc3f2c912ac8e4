/* tree JOURNAL SEED KINDS: a tree of processes that is hard to stop, and that ends by itself.
 *
 * Every process holds a lock on the journal, ignores every signal that it can, and keeps appending to it.
 * Each letter of KINDS is one step of the first process. See tree.py for the letters.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { LIFE_SECONDS = 20, MOST_HOPS = 500, CHAIN_LENGTH = 4 };

static int journal;
static time_t deadline;

static time_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec;
}

static void note(char letter) {
    if (write(journal, &letter, 1) != 1) _exit(3);
}

static void *keep_writing(void *unused) {
    while (now() < deadline) {
        note('.');
        usleep(4000);
    }
    _exit(0);
    return unused;
}

static void move_to_new_pid(void) {
    if (fork() > 0) _exit(0);
}

static void become(char kind) {
    pthread_t thread;
    switch (kind) {
    case 'g':
        setpgid(0, 0);
        break;
    case 'd':
        setsid();
        move_to_new_pid();
        break;
    case 'c':
        for (int link = 0; link < CHAIN_LENGTH && fork() == 0; link++) usleep(rand() % 2000);
        break;
    case 'h':
    case 'H':
        for (int hop = 0; hop < MOST_HOPS && now() < deadline; hop++) {
            move_to_new_pid();
            if (kind == 'H') setsid();
            note('h');
            if (hop % 4 == 3) usleep(3000);
        }
        break;
    case 't': /* /proc shows a zombie, while its other thread goes on */
        if (pthread_create(&thread, NULL, keep_writing, NULL) == 0) syscall(SYS_exit, 0);
        break;
    case 'v': /* the parent waits in the kernel, where only SIGKILL reaches it */
        if (vfork() == 0) keep_writing(NULL);
        break;
    }
    keep_writing(NULL);
}

int main(int count, char **words) {
    struct flock lock = {.l_type = F_RDLCK};
    if (count != 4 || (journal = open(words[1], O_RDWR | O_APPEND)) < 0) return 2;
    if (fcntl(journal, F_OFD_SETLK, &lock) < 0) return 2;
    note('S');
    for (int number = 1; number < NSIG; number++) signal(number, SIG_IGN);
    deadline = now() + LIFE_SECONDS;
    srand(atoi(words[2]));
    for (char *kind = words[3]; *kind; kind++) {
        usleep(rand() % 4000);
        if (*kind == 'x') {
            note('X');
            return 1;
        }
        pid_t child = fork();
        if (child < 0) return 4;
        if (child == 0) become(*kind);
    }
    note('G');
    keep_writing(NULL);
}
