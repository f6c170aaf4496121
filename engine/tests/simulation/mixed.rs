//! A fabric with keys, as on RDMA, and its fallback without, as on TCP.

use weft_conformance::traffic::{Plan, Sink, Source};
use weft_core::fabric::{Fabric, Tuning};
use weft_core::transport::{Buffer, Receiver, Sender, Transport};
use weft_core::{Device, Env, MemoryKind, Qos, Result};
use weft_engine::{ConnectionStatus, Engine, Mixed, Simulation};
use weft_sim::{Network, Rng, Sim};
use weft_testing::assert_says;
use weft_testing::simulation::{Clock, Medium, World, devices, run, seeds};
use weft_testing::traffic::lend;

fn rdma(network: &Network, devices: Vec<Device>) -> Sim {
    Sim::new(network, devices, Tuning::new(192, 1 << 20)).with_keys().named("rdma")
}

fn tcp(network: &Network, reaches_gpu: bool) -> Sim {
    let mut device = Device::new("eth0");
    device.cuda = reaches_gpu;
    Sim::new(network, vec![device], Tuning::new(16_384, 8192)).named("tcp")
}

/// The fallback's network. Its faults also cut or mend the only cable of the first, so that traffic
/// moves to and fro.
struct Fallback {
    network: Network,
    first: Network,
    is_cut: std::cell::Cell<bool>,
}

impl Medium for Fallback {
    fn step(&self) {
        self.network.step();
    }

    fn fail(&self) {
        self.network.reset_one();
        self.first.set_cut(0, !self.is_cut.replace(!self.is_cut.get()));
    }

    fn heal(&self) {
        self.first.set_cut(0, false);
    }
}

#[test]
fn every_byte_arrives_once_over_two_fabrics() {
    for seed in seeds(40) {
        let (first, network) = (Network::seeded(seed), Network::seeded(!seed));
        let fabrics = [(); 2].map(|()| Mixed::new(rdma(&first, devices(1)), tcp(&network, false)));
        let mut world = World::of(first.clone(), fabrics, Clock::default(), 0);
        // With every other seed, the first fabric is out of reach at the start.
        first.set_cut(0, seed % 2 == 1);
        world.medium = Some(Box::new(Fallback { network, first, is_cut: (seed % 2 == 1).into() }));
        run(&world, Rng(seed), 24).unwrap_or_else(|problem| panic!("seed {seed}: {problem}"));
    }
}

/// An engine of any fabric.
trait Host: Transport {
    fn tick(&self);
    fn connection(&self) -> ConnectionStatus;
}

impl<F: Fabric> Host for Engine<F> {
    fn tick(&self) {
        self.tick();
    }

    fn connection(&self) -> ConnectionStatus {
        self.status().remove(0)
    }
}

/// The two networks of hosts that may differ.
struct Site {
    rdma: Network,
    tcp: Network,
    clock: Clock,
    env: Env,
}

impl Site {
    fn new() -> Self {
        let (rdma, tcp) = (Network::seeded(1), Network::seeded(2));
        Self { rdma, tcp, clock: Clock::default(), env: Env::default() }
    }

    fn host<F: Fabric>(&self, fabric: F) -> Engine<F> {
        let simulation = Simulation { clock: Some(self.clock.clone()), first_sequence: 0 };
        Engine::simulated(fabric, &self.env, simulation).unwrap()
    }

    fn with_both(&self, cards: usize) -> impl Host + use<> {
        self.host(Mixed::new(rdma(&self.rdma, devices(cards)), tcp(&self.tcp, false)))
    }

    fn with_gpudirect(&self, fallback_reaches_gpu: bool) -> impl Host + use<> {
        let mut cards = devices(1);
        cards[0].cuda = true;
        self.host(Mixed::new(rdma(&self.rdma, cards), tcp(&self.tcp, fallback_reaches_gpu)))
    }

    fn cut_rdma(&self, is_cut: bool) {
        (0..8).for_each(|cable| self.rdma.set_cut(cable, is_cut));
    }

    fn seconds(&self) -> f64 {
        self.clock.load(std::sync::atomic::Ordering::Relaxed) as f64 / 1e6
    }

    fn until<T>(
        &self,
        hosts: [&dyn Host; 2],
        mut attempt: impl FnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        loop {
            if let Some(value) = attempt()? {
                return Ok(value);
            }
            assert!(self.seconds() < 300.0, "nothing happened");
            self.clock.fetch_add(2000, std::sync::atomic::Ordering::Relaxed);
            for _ in 0..8 {
                self.rdma.step();
                self.tcp.step();
            }
            hosts.iter().for_each(|host| host.tick());
        }
    }

    fn connect<'a>(
        &'a self,
        from: &'a dyn Host,
        to: &'a dyn Host,
        kinds: [MemoryKind; 2],
    ) -> Result<Stream<'a>> {
        let (hosts, (mut listener, mut handle)) = ([from, to], to.listen(0)?);
        let sender = self.until(hosts, || from.connect(0, &mut handle, Qos::default()))?;
        let receiver = self.until(hosts, || listener.accept())?;
        let plan = Plan::cycling(&[8, 100_000, 1000], 0);
        let source = Source::new(&*sender, plan.clone(), kinds[0])?;
        let sink = Sink::new(&*receiver, plan, kinds[1])?;
        Ok(Stream { sender, receiver, source, sink, site: self, hosts })
    }
}

const ON_HOST: [MemoryKind; 2] = [MemoryKind::Host; 2];

/// Checked messages.
struct Stream<'a> {
    sender: Box<dyn Sender>,
    receiver: Box<dyn Receiver>,
    source: Source,
    sink: Sink,
    site: &'a Site,
    hosts: [&'a dyn Host; 2],
}

impl Stream<'_> {
    /// Returns the devices of the sender that carried some of the `count` messages.
    fn deliver(&mut self, count: usize) -> std::result::Result<Vec<String>, String> {
        let (before, limit) = (self.hosts[0].connection().rails, self.sink.done + count);
        (self.source.limit, self.sink.limit) = (limit, limit);
        let mut advance = || {
            Ok::<_, weft_conformance::traffic::Failure>(
                self.source.advance(&*self.sender)?.min(self.sink.advance(&*self.receiver)?),
            )
        };
        let outcome = self.site.until(self.hosts, || match advance() {
            Ok(done) => Ok((done == limit).then_some(Ok(()))),
            Err(failure) => Ok(Some(Err(failure.to_string()))),
        });
        outcome.unwrap()?;
        let mut rails = self.hosts[0].connection().rails;
        rails.retain(|rail| {
            let old = before.iter().find(|old| old.device == rail.device);
            rail.counters.bytes > old.map_or(0, |old| old.counters.bytes)
        });
        Ok(rails.into_iter().map(|rail| rail.device).collect())
    }

    fn pass(&self, seconds: f64) {
        let end = self.site.seconds() + seconds;
        self.site.until(self.hosts, || Ok((self.site.seconds() > end).then_some(()))).unwrap();
    }
}

/// The receiver's last word is lost, so the next connection joins a peer that only the sender has.
#[test]
fn a_peer_that_ended_as_rdma_died_does_not_hold_up_a_connection_over_the_fallback() {
    let site = Site::new();
    let (from, to) = (site.with_both(1), site.with_both(1));
    let mut first = site.connect(&from, &to, ON_HOST).unwrap();
    first.deliver(3).unwrap();
    site.cut_rdma(true);
    let Stream { sender: _sender, receiver, sink: _sink, source: _source, .. } = first;
    // SAFETY: it is empty.
    unsafe { receiver.receive(&[Buffer::EMPTY]) }.unwrap().unwrap();
    drop(receiver);
    let start = site.seconds();
    let _second = site.connect(&from, &to, ON_HOST).unwrap();
    assert!(site.seconds() < start + 10.0, "{}", site.seconds() - start);
}

#[test]
fn the_caller_sees_nothing_of_the_fallback() {
    let host = Site::new().with_both(2);
    let names: Vec<_> = host.devices().into_iter().map(|device| device.name).collect();
    assert_eq!(
        (host.name(), host.fallback_name(), names),
        ("rdma", Some("tcp"), vec!["sim0".into(), "sim1".into()])
    );
    assert!(host.listen(2).is_err() && host.fuse(&[0, 2]).is_err());
    assert_eq!(host.fuse(&[0, 1]).unwrap(), 2);
}

#[test]
fn traffic_takes_the_fallback_only_while_every_other_rail_is_dead() {
    for cards in [1, 2, 8] {
        let site = Site::new();
        let (from, to) = (site.with_both(cards), site.with_both(cards));
        let mut stream = site.connect(&from, &to, ON_HOST).unwrap();
        stream.deliver(30).unwrap();
        stream.pass(5.0);
        assert!(to.connection().rails.iter().all(|rail| rail.device != "eth0"));

        site.cut_rdma(true);
        let cut_at = site.seconds();
        stream.deliver(1).unwrap();
        assert!(site.seconds() < cut_at + 3.0, "it took {} s", site.seconds() - cut_at);
        assert_eq!(stream.deliver(30).unwrap(), ["eth0"]);

        site.cut_rdma(false);
        stream.pass(20.0);
        let carriers = stream.deliver(30).unwrap();
        assert!(carriers.iter().all(|it| it.starts_with("sim")), "{carriers:?}");
    }
}

#[test]
fn a_peer_whose_rdma_never_answered_is_reached_by_the_fallback_until_it_does() {
    let site = Site::new();
    let (from, to) = (site.with_both(1), site.with_both(1));
    site.cut_rdma(true);
    let mut stream = site.connect(&from, &to, ON_HOST).unwrap();
    assert!(site.seconds() < 3.0, "{}", site.seconds());
    assert_eq!(stream.deliver(30).unwrap(), ["eth0"]);
    site.cut_rdma(false);
    stream.pass(20.0);
    assert_eq!(stream.deliver(30).unwrap(), ["sim0"]);
}

#[test]
fn hosts_that_differ_take_the_best_fabric_that_they_share() {
    type Open = fn(&Site) -> Box<dyn Host>;
    let others: [(Open, _); 3] = [
        (|site| Box::new(site.host(tcp(&site.tcp, false))), "eth0"),
        (|site| Box::new(site.host(rdma(&site.rdma, devices(1)))), "sim0"),
        (
            |site| {
                let another = rdma(&site.rdma, devices(1)).named("another");
                Box::new(site.host(Mixed::new(another, tcp(&site.tcp, false))))
            },
            "eth0",
        ),
    ];
    for (other, carrier) in others {
        for both_sends in [true, false] {
            let site = Site::new();
            let (both, other) = (site.with_both(8), other(&site));
            let [from, to]: [&dyn Host; 2] =
                if both_sends { [&both, &*other] } else { [&*other, &both] };
            assert_eq!(site.connect(from, to, ON_HOST).unwrap().deliver(30).unwrap(), [carrier]);
        }
    }
}

#[test]
fn addresses_that_are_too_long_for_one_handle_serve_every_kind_of_peer() {
    for (rdma_len, tcp_len) in [(60, 72), (88, 88)] {
        let site = Site::new();
        let long = || {
            site.host(Mixed::new(
                rdma(&site.rdma, devices(1)).with_address_len(rdma_len),
                tcp(&site.tcp, false).with_address_len(tcp_len),
            ))
        };
        let (alike, only_tcp, only_rdma) =
            (long(), site.host(tcp(&site.tcp, false)), site.host(rdma(&site.rdma, devices(1))));
        let senders: [(&dyn Host, _); 3] =
            [(&alike, "sim0"), (&only_tcp, "eth0"), (&only_rdma, "sim0")];
        for (from, carrier) in senders {
            let to = long();
            let mut stream = site.connect(from, &to, ON_HOST).unwrap();
            stream.pass(2.0);
            assert_eq!(stream.deliver(30).unwrap(), [carrier]);
            // The whole address is not taken for a second listener.
            assert_eq!(from.connection().rails.len(), 1);
        }
    }
}

/// Only an eager message finishes with no receive posted.
#[test]
fn a_peer_that_only_the_fallback_reaches_gets_its_eager_limit() {
    let site = Site::new();
    let (both, plain, alike) =
        (site.with_both(1), site.host(tcp(&site.tcp, false)), site.with_both(1));
    let cases: [([&dyn Host; 2], _); 3] =
        [([&both, &plain], true), ([&plain, &both], true), ([&both, &alike], false)];
    for ([from, to], is_eager) in cases {
        let stream = site.connect(from, to, ON_HOST).unwrap();
        let mut message = lend(vec![7; 10_000].leak());
        let memory = weft_core::Memory::host(message.address, message.len);
        // SAFETY: the memory is leaked, and so outlives the connection.
        let request = unsafe {
            message.region = Some(stream.sender.register(memory).unwrap());
            stream.sender.send(&message).unwrap()
        };
        assert_eq!(request.is_some(), is_eager);
    }
}

#[test]
fn a_fabric_that_stands_alone_at_either_end_never_becomes_another() {
    for both_sends in [true, false] {
        let site = Site::new();
        let (both, alone) = (site.with_both(1), site.host(rdma(&site.rdma, devices(1))));
        let [from, to]: [&dyn Host; 2] = if both_sends { [&both, &alone] } else { [&alone, &both] };
        let mut stream = site.connect(from, to, ON_HOST).unwrap();
        site.cut_rdma(true);
        assert_says(&stream.deliver(3).unwrap_err(), &["has been dead for 60s"]);
    }
    let site = Site::new();
    let (from, to) = (site.host(tcp(&site.tcp, false)), site.host(rdma(&site.rdma, devices(1))));
    let refusal = site.connect(&from, &to, ON_HOST).err().unwrap().to_string();
    assert_says(&refusal, &["transport tcp and the peer chose rdma;", "WEFT_TRANSPORT"]);
}

#[test]
fn a_host_that_nccl_plans_differently_for_falls_back_only_towards_its_like() {
    let site = Site::new();
    let cards = devices(1).into_iter().map(|mut card| {
        card.latency_us = 75.0;
        card
    });
    let [from, to] = [(); 2].map(|()| {
        site.host(Mixed::new(rdma(&site.rdma, cards.clone().collect()), tcp(&site.tcp, false)))
    });
    let plain = site.host(tcp(&site.tcp, false));
    let refusal = site.connect(&from, &plain, ON_HOST).err().unwrap().to_string();
    assert_says(&refusal, &["NCCL plans differently on rdma", "WEFT_TRANSPORT"]);
    let mut stream = site.connect(&from, &to, ON_HOST).unwrap();
    site.cut_rdma(true);
    // The first of these were given to the dead rail too.
    stream.deliver(3).unwrap();
    assert_eq!(stream.deliver(3).unwrap(), ["eth0"]);
}

#[test]
fn one_rail_means_no_fallback_and_still_reaches_a_host_without_rdma() {
    let site = Site { env: Env::default().with("WEFT_RAILS", 1), ..Site::new() };
    let (from, to) = (site.with_both(2), site.with_both(2));
    let mut stream = site.connect(&from, &to, ON_HOST).unwrap();
    site.cut_rdma(true);
    assert_says(&stream.deliver(3).unwrap_err(), &["has been dead for 60s"]);
    let (from, to) = (site.with_both(2), site.host(tcp(&site.tcp, false)));
    assert_eq!(site.connect(&from, &to, ON_HOST).unwrap().deliver(3).unwrap(), ["eth0"]);
}

#[test]
fn gpu_memory_never_takes_a_fallback_that_cannot_reach_it() {
    let site = Site::new();
    let (gpu, plain) = (site.with_gpudirect(false), site.host(tcp(&site.tcp, false)));
    let refusal = |from, to| site.connect(from, to, ON_HOST).err().unwrap().to_string();
    assert_says(&refusal(&gpu, &plain), &["sim0 may be given GPU memory, which tcp cannot reach"]);
    assert_says(&refusal(&plain, &gpu), &["the peer chose rdma", "cannot reach its GPU memory"]);

    let other = site.with_both(1);
    let mut stream = site.connect(&other, &gpu, [MemoryKind::Host, MemoryKind::Cuda]).unwrap();
    stream.deliver(3).unwrap();
    site.cut_rdma(true);
    assert_says(&stream.deliver(3).unwrap_err(), &["has been dead for 60s"]);
}

#[test]
fn gpu_memory_takes_a_fallback_that_reaches_it() {
    use MemoryKind::{Cuda, Host as Ram};
    for kinds in [[Cuda, Cuda], [Cuda, Ram], [Ram, Cuda]] {
        let site = Site::new();
        let [from, to] = kinds.map(|kind| match kind {
            Cuda => Box::new(site.with_gpudirect(true)) as Box<dyn Host>,
            Ram => Box::new(site.host(tcp(&site.tcp, false))),
        });
        let mut stream = site.connect(&*from, &*to, kinds).unwrap();
        stream.deliver(6).unwrap();
        site.cut_rdma(true);
        stream.deliver(3).unwrap();
        assert_eq!(stream.deliver(30).unwrap(), ["eth0"]);
    }
}
