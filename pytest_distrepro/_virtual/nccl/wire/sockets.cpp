#include "nccl/wire/sockets.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cinttypes>
#include <cstdio>
#include <random>
#include <system_error>

namespace vgpu {
namespace {

int checked(int result, const char* call) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), call);
  return result;
}

sockaddr_un socketName(Address address) {
  sockaddr_un name{};
  name.sun_family = AF_UNIX;
  std::snprintf(name.sun_path + 1, sizeof name.sun_path - 1, "distrepro-%016" PRIx64, address);
  return name;
}

bool isOwnUser(int connection) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == geteuid();
}

}  // namespace

uint64_t randomId() {
  std::random_device source;
  return std::uniform_int_distribution<uint64_t>()(source);
}

int listenAt(Address address) {
  const int type = SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK;
  const int listener = checked(socket(AF_UNIX, type, 0), "socket");
  const sockaddr_un name = socketName(address);
  checked(bind(listener, reinterpret_cast<const sockaddr*>(&name), sizeof name), "bind");
  checked(listen(listener, SOMAXCONN), "listen");
  return listener;
}

int connectTo(Address address) {
  const int connection = checked(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket");
  const sockaddr_un name = socketName(address);
  const auto* target = reinterpret_cast<const sockaddr*>(&name);
  if (TEMP_FAILURE_RETRY(connect(connection, target, sizeof name)) < 0 || !isOwnUser(connection)) {
    close(connection);
    return -1;
  }
  const int buffer = 4 << 20;  // The kernel grants what it can.
  setsockopt(connection, SOL_SOCKET, SO_SNDBUF, &buffer, sizeof buffer);
  return connection;
}

int acceptFrom(int listener) {
  while (true) {
    const int connection = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
    if (connection < 0 && errno == EAGAIN) return -1;
    if (isOwnUser(checked(connection, "accept"))) return connection;
    close(connection);
  }
}

}  // namespace vgpu
