// Each connection gets a DEALER socket of its own. libzmq's reconnection would carry queued messages
// over to the next connection, and it gives up for good after a corrupt frame.
#include "dealer.h"

#include <cerrno>

#include "greeting.h"
#include "stream.h"

namespace spectre {
namespace {

// Not -1 ("never"), with which libzmq discards a lost connection's unread messages.
constexpr int kNeverReconnectMilliseconds = 1'000'000'000;

// What the next attempt is for. A drafter that cannot read our handshake just hangs up, so a hang-up
// counts as a refusal only if a probe then finds a listener, and that listener hangs up again.
// kListen is a probe that follows no hang-up.
enum class Attempt { kConnect, kProbe, kConfirm, kListen };

struct Connection {
  Connection(zmq::Context& context, zmq::SocketType type) : socket(context, type), monitor(context, socket) {}

  zmq::Socket socket;
  zmq::Monitor monitor;
  Stream stream;
  std::optional<GreetingProbe> probe;
  Time started = Clock::now();
  bool accepted = false;
  bool up = false;
};

struct Peer {
  std::string endpoint;
  std::unique_ptr<Connection> connection;
  Time retry_at{};
  Attempt attempt = Attempt::kConnect;
  std::optional<EventKind> complaint = std::nullopt;  // REFUSED or FOREIGN, while it stands.
  // Until its listener goes, a drafter that is mute or garbled is paused or on a bad line, not foreign.
  bool known_drafter = false;
};

class DealerEngine : public Engine {
 public:
  DealerEngine(Mailbox& mailbox, std::optional<DealerKeys> keys, Duration heartbeat)
      : Engine(mailbox, heartbeat), keys_(std::move(keys)) {}

  // These two run on the caller's thread, so that a bad endpoint raises there.
  void add(PeerId id, const std::string& endpoint) {
    Peer peer{endpoint, dial(endpoint, Attempt::kConnect)};
    mailbox_.enrol(id);
    request(id, std::move(peer));
  }

  void remove(PeerId id) {
    mailbox_.forget(id);
    request(id, std::nullopt);
  }

  zmq::SendResult transmit(PeerId id, std::string_view payload) override {
    const auto found = peers_.find(id);
    if (found == peers_.end() || !found->second.connection) return zmq::SendResult::kUnreachable;
    Connection& connection = *found->second.connection;
    const zmq::SendResult result = connection.socket.send(payload);
    if (result == zmq::SendResult::kSent) connection.stream.count_send();
    return result;
  }

  void read(std::vector<zmq::Socket*>& sockets) override {
    apply_requests();
    for (auto& [id, peer] : peers_) {
      if (peer.connection && peer.connection->probe) read_probe(id, peer);
      read_monitor(id, peer);
      if (peer.connection && peer.connection->up && !read_messages(id, *peer.connection, kBurst)) {
        hang_up(id, peer);
      }
      if (!peer.connection) continue;
      Connection& connection = *peer.connection;
      if (connection.up || connection.probe) sockets.push_back(&connection.socket);
      sockets.push_back(&connection.monitor.socket());
    }
  }

  void tick(Time now) override {
    for (auto& [id, peer] : peers_) {
      Connection* connection = peer.connection.get();
      if (!connection) {
        if (now >= peer.retry_at && mailbox_.has_room_for_connections()) redial(peer);
      } else if (connection->up) {
        if (!connection->stream.stalled(now, silence_limit())) continue;
        // libzmq closes in its own time, and until then would go on writing what is now stale.
        connection->stream.cut();
        hang_up(id, peer);
      } else if (now - connection->started >= handshake_limit()) {
        time_out(id, peer);
      }
    }
  }

  void set_linger(int milliseconds) override {
    for (auto& [id, peer] : peers_) {
      if (peer.connection && peer.connection->up) peer.connection->socket.set(zmq::kLinger, milliseconds);
    }
  }

 private:
  using Request = std::pair<PeerId, std::optional<Peer>>;  // No peer means "remove".

  void request(PeerId id, std::optional<Peer> peer) {
    std::lock_guard lock(requests_mutex_);
    requests_.emplace_back(id, std::move(peer));
    mailbox_.work.raise();
  }

  void apply_requests() {
    std::vector<Request> requests;
    {
      std::lock_guard lock(requests_mutex_);
      requests.swap(requests_);
    }
    for (auto& [id, peer] : requests) {
      if (peer) {
        peers_.emplace(id, std::move(*peer));
      } else {
        peers_.erase(id);
      }
    }
  }

  std::unique_ptr<Connection> dial(const std::string& endpoint, Attempt attempt) {
    const bool probing = attempt == Attempt::kProbe || attempt == Attempt::kListen;
    auto connection = std::make_unique<Connection>(context_, probing ? zmq::kStream : zmq::kDealer);
    zmq::Socket& socket = connection->socket;
    socket.set(zmq::kReconnectInterval, kNeverReconnectMilliseconds);
    if (probing) {
      connection->probe.emplace(keys_.has_value());
    } else {
      configure(socket);
    }
    if (keys_ && !probing) {
      socket.set(zmq::kCurveServerKey, keys_->server_key);
      socket.set(zmq::kCurvePublicKey, keys_->public_key);
      socket.set(zmq::kCurveSecretKey, keys_->secret_key);
    }
    socket.connect(endpoint);
    return connection;
  }

  void redial(Peer& peer) {
    try {
      peer.connection = dial(peer.endpoint, peer.attempt);
    } catch (const zmq::Error&) {
      // The endpoint was accepted before, so the process is short of descriptors.
      peer.retry_at = Clock::now() + kRefusedDelay;
    }
  }

  void read_monitor(PeerId id, Peer& peer) {
    while (peer.connection) {
      Connection& connection = *peer.connection;
      const auto event = connection.monitor.next();
      if (!event) return;
      if (event->type == zmq::kConnected) {
        connection.stream = Stream(event->value);
        connection.accepted = true;
      } else if (event->type == zmq::kHandshakeSucceeded && !connection.probe) {
        connection.up = peer.known_drafter = true;
        peer.complaint.reset();
        mailbox_.report(id, EventKind::kUp);
      } else if (event->type == zmq::kHandshakeFailedAuth && !connection.up) {
        refuse(id, peer);
      } else if (event->type == zmq::kDisconnected && !connection.probe) {
        connection.up ? hang_up(id, peer) : note_broken_handshake(id, peer);
      } else if (event->type == zmq::kConnectRetried && !connection.accepted) {
        note_nobody(id, peer);
      }
    }
  }

  void read_probe(PeerId id, Peer& peer) {
    switch (peer.connection->probe->advance(peer.connection->socket)) {
      case GreetingProbe::Verdict::kPending:
        return;
      case GreetingProbe::Verdict::kNobody:
        return note_nobody(id, peer);
      case GreetingProbe::Verdict::kGarbled:
        return note_stranger(id, peer);
      case GreetingProbe::Verdict::kSameMechanism:
        return hang_up(id, peer, peer.attempt == Attempt::kProbe ? Attempt::kConfirm : Attempt::kConnect);
      case GreetingProbe::Verdict::kOtherMechanism:
        return refuse(id, peer);
    }
  }

  // False if the peer is flooding.
  bool read_messages(PeerId id, Connection& connection, int most) {
    zmq::Frame frame;
    for (int count = 0; count < most && connection.socket.receive(frame); ++count) {
      if (!take(id, connection.stream, connection.socket, frame)) return false;
    }
    return true;
  }

  void hang_up(PeerId id, Peer& peer, Attempt next = Attempt::kConnect) {
    if (peer.connection->up) {
      // DOWN follows the peer's last message.
      peer.connection->socket.stir();
      read_messages(id, *peer.connection, kPeerQueueLimit.messages);
      mailbox_.report(id, EventKind::kDown);
    }
    peer.connection.reset();  // The next tick redials.
    peer.attempt = next;
  }

  void note_broken_handshake(PeerId id, Peer& peer) {
    if (peer.attempt != Attempt::kConfirm) return hang_up(id, peer, Attempt::kProbe);
    // Without keys there is nothing to refuse, so it is another kind of ZMQ socket.
    keys_ ? refuse(id, peer) : note_stranger(id, peer);
  }

  void time_out(PeerId id, Peer& peer) {
    if (!peer.connection->accepted) {
      set_complaint(id, peer, std::nullopt);
      return hang_up(id, peer);
    }
    if (!peer.connection->probe) return hang_up(id, peer, Attempt::kListen);
    // A paused drafter would not have hung up before.
    if (peer.attempt == Attempt::kProbe) peer.known_drafter = false;
    note_stranger(id, peer);
  }

  void note_nobody(PeerId id, Peer& peer) {
    peer.known_drafter = false;
    set_complaint(id, peer, std::nullopt);
    hang_up(id, peer);
  }

  void note_stranger(PeerId id, Peer& peer) {
    if (peer.known_drafter) {
      set_complaint(id, peer, std::nullopt);
      return hang_up(id, peer);
    }
    set_complaint(id, peer, EventKind::kForeign);
    hang_up(id, peer, Attempt::kListen);
    peer.retry_at = Clock::now() + kForeignDelay;
  }

  void refuse(PeerId id, Peer& peer) {
    ++mailbox_.counters.auth_failures;
    peer.known_drafter = true;
    set_complaint(id, peer, EventKind::kRefused);
    hang_up(id, peer);
    peer.retry_at = Clock::now() + kRefusedDelay;
  }

  // Reports each complaint once, and DOWN when it no longer stands.
  void set_complaint(PeerId id, Peer& peer, std::optional<EventKind> complaint) {
    if (complaint != peer.complaint) mailbox_.report(id, complaint.value_or(EventKind::kDown));
    peer.complaint = complaint;
  }

  const std::optional<DealerKeys> keys_;
  std::map<PeerId, Peer> peers_;
  std::mutex requests_mutex_;
  std::vector<Request> requests_;
};

}  // namespace

Dealer::Dealer(std::optional<DealerKeys> keys, Duration heartbeat) {
  start(std::make_unique<DealerEngine>(mailbox_, std::move(keys), heartbeat));
}

PeerId Dealer::connect(const std::string& endpoint) {
  std::lock_guard lock(lifetime_);
  if (!engine_) throw zmq::Error(EBADF, "cannot connect to " + endpoint + ": the link is closed");
  if (peers_.size() >= kMaxPeers) {
    throw zmq::Error(EUSERS, "cannot connect to more than " + std::to_string(kMaxPeers) + " drafters");
  }
  const PeerId id = next_id_++;
  static_cast<DealerEngine&>(*engine_).add(id, endpoint);
  peers_.insert(id);
  return id;
}

void Dealer::disconnect(PeerId peer) {
  std::lock_guard lock(lifetime_);
  if (engine_ && peers_.erase(peer)) static_cast<DealerEngine&>(*engine_).remove(peer);
}

}  // namespace spectre
