//! A rank's side of its connection to the server.

use super::control::{self, Connection, Disconnect, Message, VERSION};
use super::greeting::{Answer, Call};
use super::server::{self, RendezvousServer};
use super::{Launch, diagnosis_time};
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use weft_core::transport::Handle;
use weft_core::{CloseOnFork, Context, Error, Result, error};
use weft_encryption::Refusal;

/// How long a port may take to show the server's hello, before the next one is tried as well.
const HELLO_TIME: Duration = Duration::from_millis(500);
/// How long one call may go unanswered, before the host's next address is tried.
const DIAL_TIME: Duration = Duration::from_secs(3);
const REDIAL: Duration = Duration::from_millis(20);
/// How often the next port is tried although the first is free.
const NEXT_PORT_INTERVAL: Duration = Duration::from_secs(1);
/// How long a rank that was refused for its key goes on looking for its server, in case it has
/// called a neighbour's.
const REFUSAL_GRACE: Duration = Duration::from_secs(2);

pub struct Member {
    rank: usize,
    timeout: Duration,
    /// `None` once the server has gone.
    connection: Option<Connection>,
    server: Option<JoinHandle<()>>,
    /// The collectives that this rank has finished.
    pub collectives: u64,
    /// Of the ranks that have left, the fewest collectives that one finished, and that rank.
    departure: Option<(u64, u32)>,
    server_has_left: bool,
    welcome: Option<Vec<Handle>>,
    failure: Option<Error>,
}

impl Member {
    /// Gives each rank the handle made for it, and returns those made for this one.
    pub fn join(
        mut launch: Launch,
        transport: String,
        handles: Vec<Handle>,
    ) -> Result<(Self, Vec<Handle>)> {
        let Launch { rank, ranks, timeout, job, .. } = launch;
        let start = Instant::now();
        let mut member = Self {
            rank,
            timeout,
            connection: None,
            server: None,
            collectives: 0,
            departure: None,
            server_has_left: false,
            welcome: None,
            failure: None,
        };
        if ranks == 1 {
            return Ok((member, handles));
        }
        let mut connection = if rank == 0 {
            let listener = launch.listen()?;
            let listener = CloseOnFork::open(|| Ok(listener))?;
            listener.set_nonblocking(true)?;
            let (ours, theirs) = Connection::pair().context(|| "cannot open a socket")?;
            let grace = diagnosis_time(timeout) / 2;
            let server = RendezvousServer::new(job, launch.key, ranks, listener, theirs, grace);
            member.server = Some(weft_core::spawn("weft-hub", || server.serve())?);
            ours
        } else {
            dial(&launch, start)?
        };
        connection.send(&Message::Join {
            job,
            rank: rank as u32,
            ranks: ranks as u32,
            transport,
            handles,
        });
        member.connection = Some(connection);
        loop {
            let checked = member.check(false, start.elapsed(), || "the job to gather".into());
            match member.welcome.take() {
                Some(handles) if handles.len() == ranks => return Ok((member, handles)),
                _ => checked?,
            }
            member.wait(REDIAL);
        }
    }

    /// Fails if the job has, or if being idle for so long means that it should.
    pub fn check(
        &mut self,
        in_collective: bool,
        idle: Duration,
        awaited: impl FnOnce() -> String,
    ) -> Result<()> {
        self.poll();
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        self.early_exit(in_collective).map_or(Ok(()), Err)?;
        if idle < self.timeout - diagnosis_time(self.timeout) {
            return Ok(());
        }
        let stall = format!("rank {} waited {idle:.1?} for {}", self.rank, awaited());
        let unanswered =
            error!(Remote, "{stall}, and rank 0 does not answer; see the output of both");
        self.report(&Message::Stalled(stall));
        Err(self.failure.get_or_insert(unanswered).clone())
    }

    /// Ends the job, and returns the first cause that any rank gave: often not this one.
    pub fn fail(&mut self, in_collective: bool, cause: Error) -> Error {
        self.report(&Message::Failed(cause.clone()));
        // If rank 0 has left, nobody names the first failure, and `cause` may be a peer's reaction to that.
        let cause = self.early_exit(in_collective).unwrap_or(cause);
        self.failure.get_or_insert(cause).clone()
    }

    /// The error, if a rank has left without joining the collective that this one is in.
    fn early_exit(&self, in_collective: bool) -> Option<Error> {
        let (finished, rank) = self.departure?;
        (in_collective && finished <= self.collectives).then(|| {
            error!(
                Remote,
                "rank {rank} left the job after {finished} collectives, while others call more; \
                 see its output"
            )
        })
    }

    /// Tells the server, and waits a little to learn the job's first failure.
    fn report(&mut self, message: &Message) {
        let (start, limit) = (Instant::now(), diagnosis_time(self.timeout));
        self.connection.iter_mut().for_each(|connection| connection.send(message));
        while self.failure.is_none() && self.connection.is_some() && start.elapsed() < limit {
            self.wait(limit.saturating_sub(start.elapsed()));
            self.poll();
        }
    }

    fn wait(&self, limit: Duration) {
        control::wait(self.connection.as_ref().map(Connection::as_raw_fd), Some(limit));
    }

    fn poll(&mut self) {
        while let Some(connection) = &mut self.connection {
            match connection.receive() {
                Ok(None) => return,
                Ok(Some(Message::Welcome(handles))) => self.welcome = Some(handles),
                Ok(Some(Message::Ping)) => connection.send(&Message::Pong),
                Ok(Some(Message::Failed(cause))) => drop(self.failure.get_or_insert(cause)),
                Ok(Some(Message::Left { rank, collectives })) => {
                    self.server_has_left |= rank == 0;
                    if self.departure.is_none_or(|(fewest, _)| collectives < fewest) {
                        self.departure = Some((collectives, rank));
                    }
                }
                Ok(Some(_)) => {}
                Err(cause) => {
                    self.connection = None;
                    if cause == Disconnect::Closed && !self.server_has_left {
                        self.failure.get_or_insert_with(|| server::died(0));
                    }
                }
            }
        }
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        if let Some(mut connection) = self.connection.take() {
            connection
                .send(&Message::Left { rank: self.rank as u32, collectives: self.collectives });
            connection.shutdown();
        }
        // A server that panicked has closed its connections, which every member has noticed.
        let _ = self.server.take().map(JoinHandle::join);
    }
}

/// Keeps calling until rank 0 answers. The later port may be a neighbour's, so it is left alone
/// unless a stranger holds the earlier, or may have held it when rank 0 started.
fn dial(launch: &Launch, start: Instant) -> Result<Connection> {
    let mut last_error = error!(Remote, "no time to try");
    // A call that has had no hello yet stays open: the server may only be slow.
    let mut calls: Vec<(SocketAddr, Call, Instant)> = Vec::new();
    let mut next_port_tried = start;
    let mut neighbour = String::new();
    let mut refused: Option<(Refusal, SocketAddr, Instant)> = None;
    while let Some(left) = launch.timeout.checked_sub(start.elapsed())
        && refused.is_none_or(|(.., since)| since.elapsed() < REFUSAL_GRACE)
    {
        let tries_next_port = next_port_tried.elapsed() > NEXT_PORT_INTERVAL;
        if tries_next_port {
            next_port_tried = Instant::now();
        }
        // In a cluster that is still starting, even the name may come late.
        let hosts = launch.resolve().map_err(|cause| last_error = cause).unwrap_or_default();
        for host in hosts {
            let mut earlier_port_is_free = false;
            for address in launch.ports().map(|port| SocketAddr::new(host, port)) {
                let open = calls.iter().position(|(called, ..)| *called == address);
                let (_, mut call, since) = match open {
                    Some(open) => calls.swap_remove(open),
                    None => match Connection::connect(address, left.clamp(REDIAL, DIAL_TIME)) {
                        Ok(connection) => (address, Call::new(connection), Instant::now()),
                        Err(cause) => {
                            earlier_port_is_free = cause.kind() == ErrorKind::ConnectionRefused;
                            last_error = cause.into();
                            if earlier_port_is_free && (tries_next_port || !calls.is_empty()) {
                                continue;
                            }
                            break;
                        }
                    },
                };
                last_error = error!(Remote, "something else holds port {}", address.port());
                match call.poll(launch.job, launch.key.as_ref())? {
                    Answer::Server(version) => {
                        return same_version(launch.rank, version).map(|()| call.connection);
                    }
                    // Most likely a neighbour's, and our own server has yet to start.
                    Answer::Refused(refusal) if earlier_port_is_free => {
                        neighbour = format!(". At {address}, {}", refusal.for_caller());
                    }
                    Answer::Refused(refusal) => {
                        refused.get_or_insert((refusal, address, Instant::now()));
                    }
                    Answer::Pending => {
                        calls.push((address, call, since));
                        if since.elapsed() < HELLO_TIME {
                            break;
                        }
                    }
                    Answer::Stranger => {}
                }
            }
        }
        control::wait(calls.iter().map(|(_, call, _)| call.connection.as_raw_fd()), Some(REDIAL));
        if calls.is_empty() {
            thread::sleep(REDIAL);
        }
    }
    if let Some((refusal, address, _)) = refused {
        let (rank, why) = (launch.rank, refusal.for_caller());
        return Err(error!(Usage, "rank {rank} cannot join the job at {address}: {why}"));
    }
    Err(error!(
        Remote,
        "rank 0 never arrived: rank {} called {} for {:?} ({last_error}); check that rank 0 starts, \
         and that MASTER_ADDR is its host{neighbour}",
        launch.rank,
        launch.place(),
        launch.timeout
    ))
}

fn same_version(rank: usize, theirs: u32) -> Result<()> {
    if theirs == VERSION {
        return Ok(());
    }
    Err(error!(
        Usage,
        "rank 0 speaks version {theirs} of the collective protocol, but rank {rank} speaks \
         {VERSION}; install the same release of Weft on every host"
    ))
}
