//! The control channel between the two processes of a test: lines of JSON over a socket.
//!
//! Both ends run the same code and meet in [`Channel::exchange`]. The *leader* is the one that
//! connected or that started the other, and its choices hold. Between hosts, a key encrypts it.

mod accept;
mod wire;

use crate::child;
use crate::exit::{Failure, Result};
use crate::output::note;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use socket2::{Domain, Socket, Type};
use std::io::{self, BufRead, BufReader, Read};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::process::Child;
use std::thread;
use std::time::{Duration, Instant};
use weft_core::Env;
use weft_encryption::{Initiator, Key, Refusal};
use wire::{Opening, PROLOGUE, Wire};

const DEFAULT_PORT: u16 = 18_600;
/// Rises with any change to what the two ends exchange.
const PROTOCOL: u32 = 2;
const MAX_LINE: u64 = 4 << 20;
/// How long an end that has failed waits to hear that the other failed first.
const CLOSE_GRACE: Duration = Duration::from_secs(2);

/// Which end of a test between two hosts this is.
#[derive(clap::Args)]
pub struct Role {
    /// Wait for one run from another host [default: every address, port 18600]
    #[arg(long, value_name = "[ADDRESS:]PORT", num_args = 0..=1, default_missing_value = "18600")]
    listen: Option<String>,
    /// Run with the host that listens
    #[arg(long, value_name = "HOST[:PORT]", conflicts_with = "listen")]
    connect: Option<String>,
    /// Follow the parent process, whose channel is stdin
    #[arg(long, hide = true, conflicts_with_all = ["listen", "connect"])]
    follow: bool,
}

#[derive(Serialize, Deserialize, PartialEq)]
struct Handshake {
    weft: String,
    protocol: u32,
}

impl Role {
    /// Whether both ends are on this machine.
    pub fn is_local(&self) -> bool {
        self.listen.is_none() && self.connect.is_none()
    }

    /// Whether this is the second process of a local test, whose parent does all the talking.
    pub fn is_child(&self) -> bool {
        self.follow
    }

    pub fn leads(&self) -> bool {
        self.listen.is_none() && !self.follow
    }

    /// Meets the other end of `weft COMMAND`. On one machine, that is this program again with the
    /// same arguments. Each later read waits for at most `timeout`.
    pub fn meet(&self, command: &str, timeout: Duration) -> Result<Channel> {
        let ours = Handshake { weft: command.into(), protocol: PROTOCOL };
        let key = Key::from_env(&Env::capture()).map_err(Failure::usage)?;
        let (channel, theirs) = match (&self.listen, &self.connect) {
            (Some(place), _) => {
                let (mut channel, theirs) = accept::accept(listen(place)?, key, timeout)?;
                channel.send(&ours)?;
                (channel, theirs)
            }
            (_, host) => {
                let mut channel = match host {
                    Some(host) => Channel::new(connect(host, timeout)?, true, timeout)?,
                    None if self.follow => inherit(timeout)?,
                    None => spawn(timeout)?,
                };
                if let (Some(_), Some(key)) = (host, key) {
                    channel.encrypt(&key)?;
                }
                let theirs = channel.exchange::<Handshake>(&ours)?;
                (channel, theirs)
            }
        };
        if theirs != ours {
            return Err(Failure::usage(format!(
                "the other end runs `weft {}` with protocol {}, and this one `weft {command}` with \
                 protocol {PROTOCOL}; run the same command and release on both",
                theirs.weft, theirs.protocol
            )));
        }
        Ok(channel)
    }
}

pub struct Channel {
    reader: BufReader<Wire>,
    leads: bool,
    timeout: Duration,
    child: Option<Child>,
}

fn broken(cause: io::Error) -> Failure {
    Failure::failed(format!("the control connection failed: {cause}"))
}

fn other_protocol() -> Failure {
    Failure::failed("the other end does not speak this program's protocol; check its address")
}

fn refused(refusal: Refusal) -> Failure {
    Failure::usage(format!("the other end refuses this one: {}", refusal.for_caller()))
}

impl Channel {
    fn new(socket: Socket, leads: bool, timeout: Duration) -> Result<Self> {
        Self::buffered(BufReader::new(Wire::new(socket)), leads, timeout)
    }

    fn buffered(reader: BufReader<Wire>, leads: bool, timeout: Duration) -> Result<Self> {
        let socket = reader.get_ref().socket();
        socket.set_read_timeout(Some(timeout)).map_err(broken)?;
        socket.set_write_timeout(Some(timeout)).map_err(broken)?;
        // A local socket has no such option.
        let _ = socket.set_tcp_nodelay(true);
        Ok(Self { reader, leads, timeout, child: None })
    }

    /// The caller's half of the key exchange.
    fn encrypt(&mut self, key: &Key) -> Result<()> {
        let (initiator, first) = Initiator::start(key, PROLOGUE)?;
        self.write(&Opening::Noise(first.into()))?;
        let answer = Opening::parse(&self.read_line()?).and_then(Opening::into_noise);
        let session = initiator.finish(&answer.ok_or_else(other_protocol)?)?;
        Wire::encrypt(&mut self.reader, session).map_err(broken)
    }

    pub fn leads(&self) -> bool {
        self.leads
    }

    /// Gives `ours` and takes theirs. Neither end returns before the other has called.
    pub fn exchange<T: Serialize + DeserializeOwned>(&mut self, ours: &T) -> Result<T> {
        self.send(ours)?;
        self.receive()
    }

    /// The leader's value, at both ends.
    pub fn agree<T: Serialize + DeserializeOwned>(&mut self, ours: T) -> Result<T> {
        if self.leads { self.send(&ours).map(|()| ours) } else { self.receive() }
    }

    /// Fails with the peer's reason if it has left. It does not wait.
    pub fn check(&mut self) -> Result<()> {
        let fd = self.reader.get_ref().socket().as_raw_fd();
        let mut poll = libc::pollfd { fd, events: libc::POLLRDHUP, revents: 0 };
        // SAFETY: the pointer is to one `pollfd`.
        while unsafe { libc::poll(&mut poll, 1, 0) } > 0 {
            self.receive::<IgnoredAny>()?;
        }
        Ok(())
    }

    /// Tells the peer why this end stops, and returns the best account of it.
    pub fn abandon(&mut self, mut failure: Failure) -> Failure {
        // The peer may be the reason, and gone.
        let _ = self.write(&Err::<(), _>(&failure.message));
        // An end that gives up closes its connections before it says why, so their error can come
        // first. An end that was only told of our failure repeats it.
        if let Some(reason) = self.read_peer_failure().filter(|it| !it.contains(&failure.message)) {
            failure.message += &format!("; the other end failed: {reason}");
        }
        failure
    }

    fn read_peer_failure(&mut self) -> Option<String> {
        let socket = self.reader.get_ref().socket();
        // This is what the peer's `check` looks for. It fails if the peer has gone.
        let _ = socket.shutdown(Shutdown::Write);
        socket.set_read_timeout(Some(CLOSE_GRACE.min(self.timeout))).ok()?;
        let mut lines = self.reader.by_ref().take(MAX_LINE).lines().map_while(io::Result::ok);
        lines.find_map(|line| serde_json::from_str::<Result<IgnoredAny, _>>(&line).ok()?.err())
    }

    /// Ends a run that went well. A child process gets the time to exit by itself.
    pub fn finish(mut self) -> Result<()> {
        self.exchange(&())?;
        match self.wait_for_child(self.timeout) {
            Some(status) if !status.success() => Err(Failure::failed(format!(
                "the second process {} at its end",
                child::describe(status)
            ))),
            _ => Ok(()),
        }
    }

    fn wait_for_child(&mut self, patience: Duration) -> Option<std::process::ExitStatus> {
        let (child, start) = (self.child.as_mut()?, Instant::now());
        while start.elapsed() < patience && matches!(child.try_wait(), Ok(None)) {
            thread::sleep(Duration::from_millis(2));
        }
        child.try_wait().ok()?
    }

    fn send(&mut self, value: &impl Serialize) -> Result<()> {
        // If the peer has left, what it said last explains more than the failure to write.
        self.write(&Ok::<_, ()>(value)).or_else(|failure| self.check().and(Err(failure)))
    }

    fn write(&mut self, frame: &impl Serialize) -> Result<()> {
        self.reader.get_mut().write_line(frame).map_err(broken)
    }

    fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        match serde_json::from_slice::<Result<T, String>>(&self.read_line()?) {
            Ok(Ok(value)) => Ok(value),
            Ok(Err(reason)) => Err(Failure::failed(format!("the other end failed: {reason}"))),
            Err(_) => Err(other_protocol()),
        }
    }

    /// The next line, unless it is a refusal.
    fn read_line(&mut self) -> Result<Vec<u8>> {
        let mut line = Vec::new();
        let reason = match self.reader.by_ref().take(MAX_LINE).read_until(b'\n', &mut line) {
            Ok(1..) => {
                let refusal = Opening::parse(&line).and_then(Opening::into_refusal);
                return refusal.map_or(Ok(line), |refusal| Err(refused(refusal)));
            }
            Err(cause) if cause.kind() == io::ErrorKind::InvalidData => return Err(broken(cause)),
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {
                format!("said nothing for {:?}; if it is only slow, raise --timeout", self.timeout)
            }
            _ => self
                .wait_for_child(Duration::from_secs(1))
                .map_or("has gone".into(), child::describe),
        };
        Err(Failure::failed(format!("the other end {reason}")))
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        if let Some(child) = &mut self.child {
            // It has usually ended already.
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

fn spawn(timeout: Duration) -> Result<Channel> {
    let (ours, theirs) = Socket::pair(Domain::UNIX, Type::STREAM, None).map_err(broken)?;
    let mut command = child::follower()?;
    command.stdin(OwnedFd::from(theirs));
    let mut channel = Channel::new(ours, true, timeout)?;
    let failure = |cause| Failure::usage(format!("cannot start a second process: {cause}"));
    channel.child = Some(command.spawn().map_err(failure)?);
    Ok(channel)
}

fn inherit(timeout: Duration) -> Result<Channel> {
    Channel::new(io::stdin().as_fd().try_clone_to_owned().map_err(broken)?.into(), false, timeout)
}

fn resolve(place: &str) -> Result<Vec<SocketAddr>> {
    let found = match place.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(address) => (address, DEFAULT_PORT).to_socket_addrs().map(Iterator::collect),
        Err(_) if place.contains(':') => place.to_socket_addrs().map(Iterator::collect),
        Err(_) => (place, DEFAULT_PORT).to_socket_addrs().map(Iterator::collect),
    };
    found.map_err(|cause| Failure::usage(format!("{place} is no HOST or HOST:PORT: {cause}")))
}

fn listen(place: &str) -> Result<TcpListener> {
    let addresses = match place.parse::<u16>() {
        Ok(port) => {
            vec![(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()]
        }
        Err(_) => resolve(place)?,
    };
    let failure = |cause| {
        Failure::usage(format!("cannot listen on {place}: {cause}; give --listen another port"))
    };
    let listener = TcpListener::bind(&*addresses).map_err(failure)?;
    let address = listener.local_addr().map_err(failure)?;
    note(&format!("listening on {address}"));
    Ok(listener)
}

/// Keeps trying for `timeout`, since the two ends are often started together.
fn connect(host: &str, timeout: Duration) -> Result<Socket> {
    let (addresses, start) = (resolve(host)?, Instant::now());
    let mut cause = io::Error::from(io::ErrorKind::TimedOut);
    while start.elapsed() < timeout {
        for address in &addresses {
            let share = (timeout / addresses.len() as u32).max(Duration::from_millis(1));
            match TcpStream::connect_timeout(address, share) {
                Ok(stream) => return Ok(stream.into()),
                Err(failed) => cause = failed,
            }
        }
        thread::sleep(Duration::from_millis(50));
    }
    let port = addresses.first().map_or(DEFAULT_PORT, SocketAddr::port);
    Err(Failure::failed(format!(
        "cannot reach {host} on port {port}: {cause}; start this command there with --listen, and \
         if a firewall blocks the port, open it or choose another"
    )))
}
