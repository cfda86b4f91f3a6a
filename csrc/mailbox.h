// The bounded queues between the application and the I/O thread. Every method is thread-safe.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "bounds.h"

namespace spectre {

using PeerId = std::int64_t;
using Payload = std::shared_ptr<const std::string>;

enum class EventKind { kMessage, kUp, kDown, kRefused, kForeign };

struct Event {
  EventKind kind;
  PeerId peer;
  std::string payload;
  Time arrived;
};

struct Counters {
  using Counter = std::atomic<std::uint64_t>;
  Counter sent{0}, received{0}, dropped_outbound{0}, dropped_inbound{0};
  Counter auth_failures{0}, connects{0}, disconnects{0}, peers_turned_away{0};

  std::map<std::string, std::uint64_t> snapshot() const;
};

// A descriptor that is readable from raise() until lower().
class Flag {
 public:
  Flag();
  ~Flag();
  Flag(const Flag&) = delete;
  Flag& operator=(const Flag&) = delete;

  void raise();
  void lower();
  int fd() const { return fd_; }

 private:
  int fd_;
};

class Mailbox {
 public:
  // The application's side.
  bool post(PeerId peer, std::string_view payload);
  std::vector<Event> collect();
  bool has_events() const { return has_events_; }
  void wait(Duration timeout);
  int fd() const { return events_flag_.fd(); }
  void enrol(PeerId peer);
  void forget(PeerId peer);  // Discards all that is queued for or from it, now and later.
  void close();
  bool closed() const { return closed_; }

  // The I/O thread's side. Only enrolled peers cause events.
  void report(PeerId peer, EventKind change);
  void retire(PeerId peer);  // Like forget(), but its events stay.
  bool deliver(PeerId peer, std::string_view payload);  // False if dropped.
  bool has_room_for_connections();
  std::vector<PeerId> peers_with_mail();
  Payload front(PeerId peer);  // Null if nothing waits.
  void pop(PeerId peer);

  Flag work;  // Wakes the I/O thread.
  Counters counters;

 private:
  struct Peer {
    bool up = false;
    // Until the application has seen a DOWN, what it sends is meant for the old connection.
    bool down_uncollected = false;
    std::deque<Payload> outbox;
    Load outbound, inbound;
  };

  Peer* find(PeerId peer);
  void push(EventKind kind, PeerId peer, std::string payload);
  void discard_outbox(Peer& peer);
  void erase(PeerId peer);
  void set_has_events(bool has_events);

  std::mutex mutex_;
  std::condition_variable arrival_;
  std::unordered_map<PeerId, Peer> peers_;
  std::vector<Event> events_;
  Load outbound_, inbound_;
  Flag events_flag_;
  std::atomic<bool> has_events_{false}, closed_{false};
};

}  // namespace spectre
