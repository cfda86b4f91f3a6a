#include "mailbox.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "libzmq.h"

namespace spectre {
namespace {

using Lock = std::unique_lock<std::mutex>;

bool fits(const Load& load, const Load& limit, std::size_t bytes) {
  return load.messages < limit.messages && load.bytes + bytes <= limit.bytes;
}

bool reserve(Load& peer, Load& total, std::size_t bytes) {
  if (!fits(peer, kPeerQueueLimit, bytes) || !fits(total, kTotalQueueLimit, bytes)) return false;
  peer = {peer.messages + 1, peer.bytes + bytes};
  total = {total.messages + 1, total.bytes + bytes};
  return true;
}

void release(Load& load, Load freed) { load = {load.messages - freed.messages, load.bytes - freed.bytes}; }

bool has_valid_size(std::string_view payload) { return !payload.empty() && payload.size() <= kMaxMessageBytes; }

}  // namespace

std::map<std::string, std::uint64_t> Counters::snapshot() const {
  return {{"sent", sent},
          {"received", received},
          {"dropped_outbound", dropped_outbound},
          {"dropped_inbound", dropped_inbound},
          {"auth_failures", auth_failures},
          {"connects", connects},
          {"disconnects", disconnects},
          {"peers_turned_away", peers_turned_away}};
}

Flag::Flag() : fd_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (fd_ < 0) throw zmq::Error(errno, "cannot create an event descriptor");
}

Flag::~Flag() { ::close(fd_); }
void Flag::raise() { eventfd_write(fd_, 1); }

void Flag::lower() {
  eventfd_t count;
  eventfd_read(fd_, &count);
}

bool Mailbox::post(PeerId id, std::string_view payload) {
  Payload copy = has_valid_size(payload) ? std::make_shared<const std::string>(payload) : nullptr;
  Lock lock(mutex_);
  Peer* peer = find(id);
  if (!copy || closed_ || !peer || !peer->up || peer->down_uncollected ||
      !reserve(peer->outbound, outbound_, payload.size())) {
    ++counters.dropped_outbound;
    return false;
  }
  const bool was_idle = peer->outbox.empty();
  peer->outbox.push_back(std::move(copy));
  lock.unlock();
  if (was_idle) work.raise();
  return true;
}

std::vector<Event> Mailbox::collect() {
  std::vector<Event> events;
  Lock lock(mutex_);
  events.swap(events_);
  inbound_ = {};
  for (auto& [id, peer] : peers_) {
    peer.inbound = {};
    peer.down_uncollected = false;
  }
  set_has_events(false);
  return events;
}

void Mailbox::wait(Duration timeout) {
  Lock lock(mutex_);
  arrival_.wait_for(lock, timeout, [this] { return has_events_ || closed_; });
}

void Mailbox::enrol(PeerId id) {
  Lock lock(mutex_);
  peers_.try_emplace(id);
}

void Mailbox::forget(PeerId id) {
  Lock lock(mutex_);
  const Peer* peer = find(id);
  if (!peer) return;
  release(inbound_, peer->inbound);
  erase(id);
  const auto is_its = [id](const Event& event) { return event.peer == id; };
  events_.erase(std::remove_if(events_.begin(), events_.end(), is_its), events_.end());
  set_has_events(!events_.empty());
}

void Mailbox::close() {
  Lock lock(mutex_);
  closed_ = true;
  events_.clear();
  inbound_ = {};
  for (auto& [id, peer] : peers_) peer.inbound = {};
  set_has_events(false);
  arrival_.notify_all();
}

void Mailbox::report(PeerId id, EventKind change) {
  Lock lock(mutex_);
  Peer* peer = find(id);
  if (!peer) return;
  const bool was_up = std::exchange(peer->up, change == EventKind::kUp);
  if (change == EventKind::kUp) ++counters.connects;
  if (change == EventKind::kDown && was_up) {
    ++counters.disconnects;
    peer->down_uncollected = true;
    discard_outbox(*peer);
  }
  push(change, id, {});
  arrival_.notify_all();
}

void Mailbox::retire(PeerId id) {
  Lock lock(mutex_);
  erase(id);
}

bool Mailbox::deliver(PeerId id, std::string_view payload) {
  std::string copy(has_valid_size(payload) ? payload : std::string_view());
  Lock lock(mutex_);
  Peer* peer = find(id);
  if (copy.empty() || closed_ || !peer || !reserve(peer->inbound, inbound_, copy.size())) {
    ++counters.dropped_inbound;
    return false;
  }
  ++counters.received;
  push(EventKind::kMessage, id, std::move(copy));
  lock.unlock();
  arrival_.notify_all();
  return true;
}

bool Mailbox::has_room_for_connections() {
  Lock lock(mutex_);
  return events_.size() - inbound_.messages < kMaxStateEvents;
}

std::vector<PeerId> Mailbox::peers_with_mail() {
  std::vector<PeerId> ids;
  Lock lock(mutex_);
  if (outbound_.messages == 0) return ids;
  for (const auto& [id, peer] : peers_) {
    if (!peer.outbox.empty()) ids.push_back(id);
  }
  return ids;
}

Payload Mailbox::front(PeerId id) {
  Lock lock(mutex_);
  const Peer* peer = find(id);
  return peer && !peer->outbox.empty() ? peer->outbox.front() : nullptr;
}

void Mailbox::pop(PeerId id) {
  Lock lock(mutex_);
  Peer* peer = find(id);
  if (!peer || peer->outbox.empty()) return;
  const Load freed{1, peer->outbox.front()->size()};
  release(peer->outbound, freed);
  release(outbound_, freed);
  peer->outbox.pop_front();
  ++counters.sent;
}

Mailbox::Peer* Mailbox::find(PeerId id) {
  const auto found = peers_.find(id);
  return found == peers_.end() ? nullptr : &found->second;
}

void Mailbox::push(EventKind kind, PeerId id, std::string payload) {
  if (closed_) return;
  events_.push_back({kind, id, std::move(payload), Clock::now()});
  set_has_events(true);
}

void Mailbox::discard_outbox(Peer& peer) {
  counters.dropped_outbound += peer.outbox.size();
  release(outbound_, peer.outbound);
  peer.outbound = {};
  peer.outbox.clear();
}

void Mailbox::erase(PeerId id) {
  if (Peer* peer = find(id)) discard_outbox(*peer);
  peers_.erase(id);
}

void Mailbox::set_has_events(bool has_events) {
  if (has_events_.exchange(has_events) == has_events) return;
  has_events ? events_flag_.raise() : events_flag_.lower();
}

}  // namespace spectre
