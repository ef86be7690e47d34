#include "nccl/wire/transport.h"

#include <pthread.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <deque>
#include <map>
#include <mutex>
#include <system_error>

#include "device/faults.h"
#include "device/progress.h"

namespace vgpu {
namespace {

struct Header {
  Route route;
  uint64_t size;
};

struct Outgoing {
  int socket = -1;  // -1 once the peer has ended.
  std::deque<std::pair<Header, Payload>> queue;
  size_t written = 0;  // Of the first message, with its header.
  bool full = false;
};

struct Incoming {
  Header header{};
  std::string payload;
  size_t read = 0;
};

class Transport {
 public:
  Transport() {
    if (poller_ < 0) throw std::system_error(errno, std::generic_category(), "epoll_create");
    watch(EPOLL_CTL_ADD, listener_, EPOLLIN);
    // A data loader's worker must not keep a dead rank's connections open.
    pthread_atfork([] { immortal<Transport>().lock.lock(); },
                   [] { immortal<Transport>().lock.unlock(); },
                   [] { immortal<Transport>().closeAll(); });
    startThread("virtual_nccl", [this] { serve(); });
  }

  Outgoing& connectionTo(Address peer) {
    if (const auto known = outgoing_.find(peer); known != outgoing_.end()) return known->second;
    const int socket = connectTo(peer);
    Outgoing& connection = outgoing_[peer];
    connection.socket = socket;
    if (socket < 0) {
      bury(connection);
    } else {
      outgoingBySocket_[socket] = &connection;
      watch(EPOLL_CTL_ADD, socket, 0);  // A hang-up is always reported.
    }
    return connection;
  }

  void write(Outgoing& to) {
    while (!to.queue.empty()) {
      auto& [header, payload] = to.queue.front();
      const size_t ofHeader = std::min(to.written, sizeof header);
      const size_t ofPayload = to.written - ofHeader;
      iovec rest[] = {{reinterpret_cast<char*>(&header) + ofHeader, sizeof header - ofHeader},
                      {const_cast<char*>(payload->data()) + ofPayload, header.size - ofPayload}};
      msghdr message{};
      message.msg_iov = rest;
      message.msg_iovlen = 2;
      const ssize_t sent = sendmsg(to.socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
      if (sent < 0) break;  // Full, or hung up. epoll reports what comes of either.
      to.written += sent;
      if (to.written == sizeof header + header.size) {
        to.queue.pop_front();
        to.written = 0;
      }
    }
    if (to.full == !to.queue.empty()) return;
    to.full = !to.full;
    watch(EPOLL_CTL_MOD, to.socket, to.full ? uint32_t{EPOLLOUT} : 0);
    if (!to.full) announce();
  }

  const Address address = randomId();
  // It guards all of this class. It is held across a fork, so that the child finds a whole state.
  std::mutex lock;
  std::map<Route, std::deque<std::string>> inbox;

 private:
  void watch(int change, int socket, uint32_t events) {
    epoll_event event{events, {.fd = socket}};
    epoll_ctl(poller_, change, socket, &event);
  }

  void drop(int socket) {
    watch(EPOLL_CTL_DEL, socket, 0);
    close(socket);
  }

  void serve() try {
    while (true) {
      // One at a time, since handling one may close another's descriptor.
      epoll_event event;
      if (epoll_wait(poller_, &event, 1, -1) != 1) continue;
      std::lock_guard held(lock);
      const int socket = event.data.fd;
      if (socket == listener_) {
        acceptAll();
      } else if (incoming_.contains(socket)) {
        read(socket);
      } else if (event.events & (EPOLLHUP | EPOLLERR)) {
        bury(*outgoingBySocket_.at(socket));
      } else {
        write(*outgoingBySocket_.at(socket));
      }
    }
  } catch (const std::exception& error) {
    failDevice(std::string("NCCL's transport failed on a virtual GPU: ") + error.what());
  }

  void acceptAll() {
    for (int socket; (socket = acceptFrom(listener_)) >= 0;) {
      incoming_[socket] = {};
      watch(EPOLL_CTL_ADD, socket, EPOLLIN);
    }
  }

  void read(int socket) {
    if (readWhatHasArrived(socket, incoming_.at(socket))) return;
    incoming_.erase(socket);
    drop(socket);
  }

  // False at the end of the connection.
  bool readWhatHasArrived(int socket, Incoming& from) {
    constexpr size_t kHeader = sizeof(Header);
    while (true) {
      char* into = reinterpret_cast<char*>(&from.header) + from.read;
      size_t wanted = kHeader - from.read;
      if (from.read >= kHeader) {
        into = from.payload.data() + (from.read - kHeader);
        wanted += from.header.size;
      }
      const ssize_t got = recv(socket, into, wanted, MSG_DONTWAIT);
      if (got <= 0) return got < 0 && errno == EAGAIN;
      from.read += got;
      if (from.read == kHeader) from.payload.resize(from.header.size);
      if (from.read == kHeader + from.header.size) {
        inbox[from.header.route].push_back(std::move(from.payload));
        from = {};
        announce();
      }
    }
  }

  // Its last words may still be on another connection, even one that is not yet accepted.
  void bury(Outgoing& peer) {
    acceptAll();
    for (auto& [socket, from] : incoming_) readWhatHasArrived(socket, from);
    if (outgoingBySocket_.erase(peer.socket)) drop(peer.socket);
    peer = {};
    announce();
  }

  void closeAll() {
    for (auto& [socket, _] : incoming_) close(socket);
    for (auto& [socket, _] : outgoingBySocket_) close(socket);
    close(listener_);
    close(poller_);
    incoming_.clear();
    outgoingBySocket_.clear();
    listener_ = poller_ = -1;
    lock.unlock();
  }

  int listener_ = listenAt(address);
  int poller_ = epoll_create1(EPOLL_CLOEXEC);
  std::map<Address, Outgoing> outgoing_;
  std::map<int, Outgoing*> outgoingBySocket_;
  std::map<int, Incoming> incoming_;
};

}  // namespace

Address ownAddress() { return immortal<Transport>().address; }

void post(Address to, const Route& route, Payload payload) {
  auto& transport = immortal<Transport>();
  std::lock_guard held(transport.lock);
  if (to == transport.address) {
    transport.inbox[route].push_back(*payload);
    announce();
    return;
  }
  Outgoing& connection = transport.connectionTo(to);
  if (connection.socket < 0) return;
  connection.queue.emplace_back(Header{route, payload->size()}, payload);
  transport.write(connection);
}

bool isFlushed(Address to) {
  auto& transport = immortal<Transport>();
  std::lock_guard held(transport.lock);
  return to == transport.address || transport.connectionTo(to).queue.empty();
}

std::optional<std::string> take(const Route& route) {
  auto& transport = immortal<Transport>();
  std::lock_guard held(transport.lock);
  const auto waiting = transport.inbox.find(route);
  if (waiting == transport.inbox.end()) return std::nullopt;
  std::string payload = std::move(waiting->second.front());
  waiting->second.pop_front();
  if (waiting->second.empty()) transport.inbox.erase(waiting);
  return payload;
}

bool hasEnded(Address process) {
  auto& transport = immortal<Transport>();
  std::lock_guard held(transport.lock);
  return process != transport.address && transport.connectionTo(process).socket < 0;
}

}  // namespace vgpu
