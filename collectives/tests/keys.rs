//! The rendezvous under a key, with a thread for each rank.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};
use weft_collectives::{Communicator, Key, Launch};
use weft_core::transport::{Handle, Listener, Sender, Transport};
use weft_core::{Device, DeviceId, Env, ErrorKind, Qos, Report, Result};
use weft_testing::assert_says;
use weft_testing::hosts::isolated;

const PORT: u16 = 4000;
const OURS: Option<u8> = Some(1);
const THEIRS: Option<u8> = Some(2);

fn launch(rank: usize, port: u16, key: Option<u8>) -> Launch {
    let key = key.map(|byte| Key::from_bytes([byte; 32]));
    Launch::new(rank, 2, "127.0.0.1", port).unwrap().with_key(key)
}

fn tcp() -> Box<dyn Transport> {
    let env = Env::default().with("WEFT_TRANSPORT", "tcp").with("NCCL_SOCKET_IFNAME", "=lo");
    weft_bundle::open(&env, &mut Report::default()).unwrap()
}

fn meet(launch: Launch) -> Result<()> {
    Communicator::new(tcp(), launch)?.barrier()
}

fn call(port: u16) -> TcpStream {
    let start = Instant::now();
    loop {
        match TcpStream::connect(("127.0.0.1", port)) {
            Ok(stream) => return stream,
            Err(cause) => assert!(start.elapsed() < Duration::from_secs(30), "{cause}"),
        }
        thread::sleep(Duration::from_millis(5));
    }
}

/// A transport whose handles are easy to find in a capture.
struct Marked(Box<dyn Transport>);

const MARKED: Handle = [b'H'; 128];

impl Transport for Marked {
    fn name(&self) -> &str {
        "marked"
    }

    fn devices(&self) -> Vec<Device> {
        self.0.devices()
    }

    fn listen(&self, device: DeviceId) -> Result<(Box<dyn Listener>, Handle)> {
        Ok((self.0.listen(device)?.0, MARKED))
    }

    fn connect(&self, _: DeviceId, _: &mut Handle, _: Qos) -> Result<Option<Box<dyn Sender>>> {
        Ok(None)
    }
}

/// Copies one direction of a connection until it ends, and returns what passed.
fn relay(mut from: &TcpStream, mut to: &TcpStream) -> Vec<u8> {
    let (mut seen, mut bytes) = (Vec::new(), [0; 4096]);
    while let Ok(len @ 1..) = from.read(&mut bytes) {
        seen.extend(&bytes[..len]);
        let _ = to.write_all(&bytes[..len]);
    }
    let _ = to.shutdown(Shutdown::Write);
    seen
}

/// What passes between two ranks, each way. The relay has their port, so rank 0 takes the next.
fn capture(port: u16, key: Option<u8>) -> [Vec<u8>; 2] {
    let listener = TcpListener::bind(("127.0.0.1", port)).unwrap();
    thread::scope(|scope| {
        let join = |rank| {
            let transport = Box::new(Marked(tcp()));
            scope.spawn(move || Communicator::new(transport, launch(rank, port, key)).map(drop))
        };
        let first = join(0);
        let server = call(port + 1);
        let second = join(1);
        let member = listener.accept().unwrap().0;
        let seen = thread::scope(|scope| {
            let up = scope.spawn(|| relay(&member, &server));
            [relay(&server, &member), up.join().unwrap()]
        });
        first.join().unwrap().and(second.join().unwrap()).unwrap();
        seen
    })
}

#[test]
fn a_capture_shows_handles_and_the_job_only_without_a_key() {
    isolated(|| {
        let holds = |seen: &[u8], part: &[u8]| seen.windows(part.len()).any(|it| it == part);
        let clear = capture(PORT, None);
        // The hello is a length, a tag and then the job.
        let secrets = [&MARKED[..8], &clear[0][5..13]];
        let encrypted = capture(PORT, OURS);
        for (clear, encrypted) in clear.iter().zip(&encrypted) {
            assert!(encrypted.len() > clear.len());
            assert!(secrets.iter().all(|it| holds(clear, it) && !holds(encrypted, it)));
        }
    });
}

#[test]
fn a_rank_with_the_wrong_key_fails_soon_and_the_job_goes_on() {
    isolated(|| {
        thread::scope(|scope| {
            for (port, job, stray, words) in [
                (4000, OURS, THEIRS, "the peer has another key"),
                (5000, OURS, None, "the peer has a key and this process has none"),
                (6000, None, OURS, "this process has a key and the peer has none"),
            ] {
                scope.spawn(move || {
                    let first = thread::spawn(move || meet(launch(0, port, job)));
                    let start = Instant::now();
                    let error = meet(launch(1, port, stray)).unwrap_err();
                    assert!(start.elapsed() < Duration::from_secs(20));
                    assert_eq!(error.kind(), ErrorKind::Usage);
                    assert_says(&error.to_string(), &[words, "WEFT_KEY_FILE"]);
                    meet(launch(1, port, job)).and(first.join().unwrap()).unwrap();
                });
            }
        });
    });
}

#[test]
fn rank_0_tells_of_the_caller_that_it_refused() {
    isolated(|| {
        thread::scope(|scope| {
            for (port, job, stray, words) in [
                (4000, OURS, THEIRS, "the caller has another key"),
                (5000, OURS, None, "the caller has none"),
                (6000, None, OURS, "the caller has a key"),
            ] {
                scope.spawn(move || meet(launch(1, port, stray)).unwrap_err());
                scope.spawn(move || {
                    let impatient = launch(0, port, job).with_timeout(Duration::from_secs(3));
                    let error = meet(impatient).unwrap_err().to_string();
                    assert_says(&error, &["rank 1 never arrived", "from 127.0.0.1", words]);
                });
            }
        });
    });
}

#[test]
fn a_join_in_the_clear_learns_nothing_and_ends_nothing() {
    isolated(|| {
        // Without a key, its sender would become rank 1, and end the job by hanging up.
        let [_, join] = capture(PORT, None);
        let first = thread::spawn(|| meet(launch(0, PORT, OURS)));
        let (mut stranger, mut heard) = (call(PORT), Vec::new());
        stranger.write_all(&join).unwrap();
        stranger.read_to_end(&mut heard).unwrap();
        let (key_required, refused) = ([1, 0, 0, 0, 8], [2, 0, 0, 0, 10, 1]);
        assert_eq!(heard, [&key_required[..], &refused].concat());
        meet(launch(1, PORT, OURS)).and(first.join().unwrap()).unwrap();
    });
}

#[test]
fn jobs_with_different_keys_share_neighbouring_ports() {
    isolated(|| {
        // Our rank 1 first finds only the neighbour on the next port, for longer than it would
        // wait after a refusal on its own.
        let neighbour = thread::spawn(|| meet(launch(0, PORT + 1, THEIRS)));
        let early = thread::spawn(|| meet(launch(1, PORT, OURS)));
        thread::sleep(Duration::from_millis(3500));
        meet(launch(0, PORT, OURS)).and(early.join().unwrap()).unwrap();

        // Now the neighbour has the first port, and our rank 0 moves up.
        let moved = thread::spawn(|| meet(launch(0, PORT + 1, OURS)));
        drop(call(PORT + 2));
        meet(launch(1, PORT + 1, OURS)).and(moved.join().unwrap()).unwrap();
        meet(launch(1, PORT + 1, THEIRS)).and(neighbour.join().unwrap()).unwrap();
    });
}

#[test]
fn a_launch_checks_the_key_file_of_its_settings() {
    let env = Env::default().with("RANK", 0).with("WORLD_SIZE", 1);
    let error = Launch::from_env(&env.with("WEFT_KEY_FILE", "/no/such/key")).unwrap_err();
    assert_says(&error.to_string(), &["WEFT_KEY_FILE=/no/such/key", "weft key"]);
}
