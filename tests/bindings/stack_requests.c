/* Takes the library's place as the caller of the stack printer, to ask at chosen moments. */
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

static void (*printer)(int fd);

/* Clearing is ignored, since a request may have begun just before. */
int32_t hvd_set_stack_printer(void (*print)(int fd)) {
  if (print != NULL) printer = print;
  return 0;
}

static pthread_t start(void* (*work)(void*), void* context) {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_t thread = 0;
  pthread_create(&thread, NULL, work, context);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  return thread;
}

static void* ask_once(void* fd) {
  printer(*(int*)fd);
  return NULL;
}

static void* ask_for_ever(void* unused) {
  const int fd = memfd_create("stacks", MFD_CLOEXEC);
  while (lseek(fd, 0, SEEK_SET) == 0) printer(fd);
  return unused;
}

void ask(int fd) { pthread_join(start(ask_once, &fd), NULL); }

void keep_asking(void) { pthread_detach(start(ask_for_ever, NULL)); }
