#include "progress.h"

#include <fcntl.h>
#include <signal.h>
#include <unistd.h>

namespace selfright {
namespace {

constexpr off_t kSender = 16;
int page_file = -1;
struct sigaction earlier[NSIG];

void note_sender(int signal, siginfo_t* info, void*) {
  if (info->si_code <= 0 && info->si_pid != getpid()) {
    // A sender in another PID namespace shows as 0.
    const int64_t sender = info->si_pid != 0 ? info->si_pid : -1;
    [[maybe_unused]] const ssize_t written = pwrite(page_file, &sender, sizeof sender, kSender);
  }
  sigaction(signal, &earlier[signal], nullptr);
  raise(signal);
}

}  // namespace

void note_signal_senders(int fd) {
  if (page_file >= 0) return;
  page_file = fcntl(fd, F_DUPFD_CLOEXEC, 0);
  struct sigaction action = {};
  action.sa_sigaction = note_sender;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;
  for (const int signal : {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT, SIGTRAP}) {
    sigaction(signal, &action, &earlier[signal]);
  }
}

}  // namespace selfright
