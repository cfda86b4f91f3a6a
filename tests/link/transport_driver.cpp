// Exercises the transport's core without Python, so that it can run under sanitizers.
// Usage: transport_driver LIBZMQ SCENARIO ENDPOINT; see test_transport_sanitizers.py.
#include <cstdio>
#include <cstdlib>
#include <functional>

#include "../../csrc/dealer.h"
#include "../../csrc/router.h"

using namespace spectre;
using namespace std::chrono_literals;

#define CHECK(condition)                                                  \
  if (!(condition)) {                                                     \
    std::fprintf(stderr, "line %d: failed: %s\n", __LINE__, #condition); \
    std::_Exit(1);                                                        \
  }

namespace {

constexpr Duration kPatience = 30s;
constexpr Duration kHeartbeat = 1s;

// Collects events until `wanted` has been true `count` times, and returns the last such event.
Event await(Link& link, const std::function<bool(const Event&)>& wanted, int count = 1) {
  const Time deadline = Clock::now() + kPatience;
  while (true) {
    CHECK(Clock::now() < deadline);
    link.mailbox().wait(100ms);
    for (const Event& event : link.mailbox().collect()) {
      if (wanted(event) && --count == 0) return event;
    }
  }
}

Event await(Link& link, EventKind kind, int count = 1) {
  return await(link, [kind](const Event& event) { return event.kind == kind; }, count);
}

void await_count(const Counters::Counter& counter, std::uint64_t count) {
  const Time deadline = Clock::now() + kPatience;
  while (counter < count) {
    CHECK(Clock::now() < deadline);
    std::this_thread::sleep_for(1ms);
  }
}

class EchoServer {
 public:
  explicit EchoServer(const std::string& endpoint, std::optional<RouterKeys> keys = std::nullopt)
      : router({endpoint}, std::move(keys), kHeartbeat), thread_([this] { serve(); }) {}

  ~EchoServer() {
    router.close(10ms);
    thread_.join();
  }

  Router router;

 private:
  void serve() {
    Mailbox& mailbox = router.mailbox();
    while (!mailbox.closed()) {
      mailbox.wait(kPatience);
      for (const Event& event : mailbox.collect()) {
        if (event.kind == EventKind::kMessage) mailbox.post(event.peer, event.payload);
      }
    }
  }

  std::thread thread_;
};

void check_echo(Dealer& dealer, PeerId peer, std::size_t size) {
  const std::string payload(size, static_cast<char>(size));
  CHECK(dealer.mailbox().post(peer, payload));
  CHECK(await(dealer, EventKind::kMessage).payload == payload);
}

void in_parallel(int threads, const std::function<void()>& work) {
  std::vector<std::thread> pool;
  while (threads--) pool.emplace_back(work);
  for (std::thread& thread : pool) thread.join();
}

void traffic(const std::string& endpoint) {
  EchoServer server(endpoint);
  in_parallel(3, [&] {
    Dealer dealer(std::nullopt, kHeartbeat);
    const PeerId peer = dealer.connect(endpoint);
    await(dealer, EventKind::kUp);
    for (std::size_t size = 1; size <= kMaxMessageBytes; size *= 2) check_echo(dealer, peer, size);
    in_parallel(2, [&] {
      for (int count = 0; count < 500; ++count) CHECK(dealer.mailbox().post(peer, "burst"));
    });
    await(dealer, EventKind::kMessage, 1000);
  });
}

void restarts(const std::string& endpoint) {
  Dealer dealer(std::nullopt, kHeartbeat);
  const PeerId peer = dealer.connect(endpoint);
  for (int life = 0; life < 3; ++life) {
    {
      EchoServer server(endpoint);
      await(dealer, EventKind::kUp);
      check_echo(dealer, peer, 100);
      for (int count = 0; count < 1000; ++count) dealer.mailbox().post(peer, "in flight");
    }
    await(dealer, EventKind::kDown);
  }
}

// Peers come and go, and the link closes, while other threads use it.
void churn(const std::string& endpoint) {
  EchoServer server(endpoint);
  Dealer dealer(std::nullopt, kHeartbeat);
  std::thread closer([&] {
    await_count(server.router.mailbox().counters.disconnects, 30);
    in_parallel(2, [&] { dealer.close(5ms); });
  });
  in_parallel(3, [&] {
    try {
      while (true) {
        const PeerId peer = dealer.connect(endpoint);
        for (int count = 0; count < 10; ++count) {
          dealer.mailbox().post(peer, "x");
          dealer.mailbox().collect();
          std::this_thread::sleep_for(1ms);
        }
        dealer.disconnect(peer);
      }
    } catch (const zmq::Error&) {
      CHECK(dealer.mailbox().closed());
    }
  });
  closer.join();
}

void bad_frames(const std::string& endpoint) {
  Router router({endpoint}, std::nullopt, kHeartbeat);
  zmq::Context context;
  zmq::Socket raw(context, zmq::kDealer);
  raw.set(zmq::kSendHwm, 0);
  raw.connect(endpoint);
  raw.send("");
  raw.send("two", /*more=*/true);
  raw.send("parts");
  raw.send(std::string(kMaxMessageBytes + 1, 'x'));
  for (std::size_t count = 0; count < kPeerQueueLimit.messages + 10; ++count) raw.send("flood");
  await_count(router.mailbox().counters.dropped_inbound, 13);
  CHECK(router.mailbox().collect().size() == 1 + kPeerQueueLimit.messages);
  raw.send(std::string(kMaxFrameBytes + 1, 'x'));
  await(router, EventKind::kDown);
}

std::string key_from_environment(const char* name) {
  const char* hex = std::getenv(name);
  CHECK(hex);
  std::string key;
  for (; *hex; hex += 2) key += static_cast<char>(std::stoi(std::string(hex, 2), nullptr, 16));
  return key;
}

void curve(const std::string& endpoint) {
  const DealerKeys good{key_from_environment("TARGET_PUBLIC"), key_from_environment("TARGET_SECRET"),
                        key_from_environment("DRAFTER_PUBLIC")};
  const std::string drafter_secret = key_from_environment("DRAFTER_SECRET");
  EchoServer server(endpoint, RouterKeys{drafter_secret, {good.public_key}});
  const std::optional<DealerKeys> misfits[] = {std::nullopt,
                                               DealerKeys{good.server_key, drafter_secret, good.server_key},
                                               DealerKeys{good.public_key, good.secret_key, good.public_key}};
  for (const auto& keys : misfits) {
    Dealer dealer(keys, kHeartbeat);
    dealer.connect(endpoint);
    await(dealer, EventKind::kRefused);
  }
  Dealer dealer(good, kHeartbeat);
  const PeerId peer = dealer.connect(endpoint);
  await(dealer, EventKind::kUp);
  check_echo(dealer, peer, 100'000);
}

void stranger(const std::string& endpoint) {
  Dealer dealer(std::nullopt, kHeartbeat);
  zmq::Context context;
  zmq::Socket listener(context, zmq::kPair);
  listener.bind(endpoint);
  dealer.connect(endpoint);
  await(dealer, EventKind::kForeign);
}

// Two deliberate misuses of the core, which prove that the sanitizers see into it.
void planted_overflow(const std::string&) {
  const std::vector<char> buffer(32);
  Mailbox().post(1, std::string_view(buffer.data(), buffer.size() + 1));
}

void planted_race(const std::string&) {
  Mailbox mailbox;
  std::string payload(32, 'x');
  std::thread reader([&] { mailbox.post(1, payload); });
  while (mailbox.counters.dropped_outbound.load(std::memory_order_relaxed) == 0) std::this_thread::yield();
  payload[0] = 'y';
  reader.join();
}

}  // namespace

int main(int argc, char** argv) {
  CHECK(argc == 4);
  const std::map<std::string, void (*)(const std::string&)> scenarios = {
      {"traffic", traffic},       {"restarts", restarts}, {"churn", churn},
      {"bad_frames", bad_frames}, {"curve", curve},       {"planted_overflow", planted_overflow},
      {"stranger", stranger},     {"planted_race", planted_race}};
  zmq::load(argv[1]);
  scenarios.at(argv[2])(argv[3]);
}
