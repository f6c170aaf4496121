//! A rank's side of its line to the hub.

use super::hub::{self, Hub};
use super::line::{self, Ending, Line, Message, VERSION};
use super::{Launch, inquest};
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use weft_core::transport::Handle;
use weft_core::{CloseOnFork, Context, Error, Result, error};

/// How long a port may take to show the hub's banner, before the next one is tried as well.
const BANNER_TIME: Duration = Duration::from_millis(500);
/// How long one call may go unanswered, before the host's next address is tried.
const DIAL_TIME: Duration = Duration::from_secs(3);
const REDIAL: Duration = Duration::from_millis(20);
/// How often the next port is tried although the first is free.
const EXPLORE: Duration = Duration::from_secs(1);

pub struct Member {
    rank: usize,
    timeout: Duration,
    /// `None` once the hub has gone.
    line: Option<Line>,
    hub: Option<JoinHandle<()>>,
    /// The collectives that this rank has finished.
    pub collectives: u64,
    /// Of the ranks that have left, the fewest collectives that one finished, and that rank.
    departure: Option<(u64, u32)>,
    hub_has_left: bool,
    welcome: Option<Vec<Handle>>,
    verdict: Option<Error>,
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
            line: None,
            hub: None,
            collectives: 0,
            departure: None,
            hub_has_left: false,
            welcome: None,
            verdict: None,
        };
        if ranks == 1 {
            return Ok((member, handles));
        }
        let line = if rank == 0 {
            let listener = launch.listen()?;
            let listener = CloseOnFork::open(|| Ok(listener))?;
            listener.set_nonblocking(true)?;
            let (ours, theirs) = Line::pair().context(|| "cannot open a socket")?;
            let hub = Hub::new(job, ranks, listener, theirs, inquest(timeout) / 2);
            member.hub = Some(weft_core::spawn("weft-hub", || hub.serve())?);
            ours
        } else {
            dial(&launch, start)?
        };
        line.send(&Message::Join {
            job,
            rank: rank as u32,
            ranks: ranks as u32,
            transport,
            handles,
        });
        member.line = Some(line);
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
        self.hear();
        if let Some(verdict) = &self.verdict {
            return Err(verdict.clone());
        }
        self.desertion(in_collective).map_or(Ok(()), Err)?;
        if idle < self.timeout - inquest(self.timeout) {
            return Ok(());
        }
        let complaint = format!("rank {} waited {idle:.1?} for {}", self.rank, awaited());
        let unanswered =
            error!(Remote, "{complaint}, and rank 0 does not answer; see the output of both");
        self.report(&Message::Stalled(complaint));
        Err(self.verdict.get_or_insert(unanswered).clone())
    }

    /// Ends the job, and returns the first cause that any rank gave: often not this one.
    pub fn fail(&mut self, in_collective: bool, cause: Error) -> Error {
        self.report(&Message::Failed(cause.clone()));
        // If rank 0 has left there is no verdict, and `cause` may be a peer's reaction to that.
        let cause = self.desertion(in_collective).unwrap_or(cause);
        self.verdict.get_or_insert(cause).clone()
    }

    /// The error, if a rank has left without joining the collective that this one is in.
    fn desertion(&self, in_collective: bool) -> Option<Error> {
        let (finished, rank) = self.departure?;
        (in_collective && finished <= self.collectives).then(|| {
            error!(
                Remote,
                "rank {rank} left the job after {finished} collectives, while others call more; \
                 see its output"
            )
        })
    }

    /// Tells the hub, and waits a little for its verdict.
    fn report(&mut self, message: &Message) {
        let (start, limit) = (Instant::now(), inquest(self.timeout));
        self.line.iter().for_each(|line| line.send(message));
        while self.verdict.is_none() && self.line.is_some() && start.elapsed() < limit {
            self.wait(limit.saturating_sub(start.elapsed()));
            self.hear();
        }
    }

    fn wait(&self, limit: Duration) {
        line::wait(self.line.as_ref().map(Line::as_raw_fd), Some(limit));
    }

    fn hear(&mut self) {
        while let Some(line) = &mut self.line {
            match line.receive() {
                Ok(None) => return,
                Ok(Some(Message::Welcome(handles))) => self.welcome = Some(handles),
                Ok(Some(Message::RollCall)) => line.send(&Message::Present),
                Ok(Some(Message::Failed(cause))) => drop(self.verdict.get_or_insert(cause)),
                Ok(Some(Message::Left { rank, collectives })) => {
                    self.hub_has_left |= rank == 0;
                    if self.departure.is_none_or(|(fewest, _)| collectives < fewest) {
                        self.departure = Some((collectives, rank));
                    }
                }
                Ok(Some(_)) => {}
                Err(ending) => {
                    self.line = None;
                    if ending == Ending::Closed && !self.hub_has_left {
                        self.verdict.get_or_insert_with(|| hub::died(0));
                    }
                }
            }
        }
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        if let Some(line) = self.line.take() {
            line.send(&Message::Left { rank: self.rank as u32, collectives: self.collectives });
            line.hang_up();
        }
        // A hub that panicked has closed its lines, which every member has noticed.
        let _ = self.hub.take().map(JoinHandle::join);
    }
}

/// Keeps calling until rank 0 answers. The later port may be a neighbour's, so it is left alone
/// unless a stranger holds the earlier, or may have held it when rank 0 started.
fn dial(launch: &Launch, start: Instant) -> Result<Line> {
    let mut obstacle = error!(Remote, "no time to try");
    // A call that has had no banner yet stays open: the hub may only be slow.
    let mut calls: Vec<(SocketAddr, Line, Instant)> = Vec::new();
    let mut explored = start;
    while let Some(left) = launch.timeout.checked_sub(start.elapsed()) {
        let explores = explored.elapsed() > EXPLORE;
        if explores {
            explored = Instant::now();
        }
        // In a cluster that is still starting, even the name may come late.
        let hosts = launch.resolve().map_err(|cause| obstacle = cause).unwrap_or_default();
        for host in hosts {
            for address in launch.ports().map(|port| SocketAddr::new(host, port)) {
                let open = calls.iter().position(|(called, ..)| *called == address);
                let (_, mut line, since) = match open {
                    Some(open) => calls.swap_remove(open),
                    None => match Line::connect(address, left.clamp(REDIAL, DIAL_TIME)) {
                        Ok(line) => (address, line, Instant::now()),
                        Err(cause) => {
                            let refused = cause.kind() == ErrorKind::ConnectionRefused;
                            obstacle = cause.into();
                            if refused && (explores || !calls.is_empty()) {
                                continue;
                            }
                            break;
                        }
                    },
                };
                obstacle = error!(Remote, "something else holds port {}", address.port());
                match line.receive() {
                    Ok(Some(Message::Banner { job, version })) if job == launch.job => {
                        return same_version(launch.rank, version).map(|()| line);
                    }
                    Ok(None) => {
                        calls.push((address, line, since));
                        if since.elapsed() < BANNER_TIME {
                            break;
                        }
                    }
                    _ => {}
                }
            }
        }
        line::wait(calls.iter().map(|(_, line, _)| line.as_raw_fd()), Some(REDIAL));
        if calls.is_empty() {
            thread::sleep(REDIAL);
        }
    }
    Err(error!(
        Remote,
        "rank 0 never arrived: rank {} called {} for {:?} ({obstacle}); check that rank 0 starts, \
         and that MASTER_ADDR is its host",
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
