//! When a stream may lend the caller's pages to the kernel, and how it knows that they are back.
//!
//! A packet refers to lent pages until someone reads it, and the kernel counts it against its
//! socket only until it leaves this network namespace. So pages are lent in two cases alone:
//!
//! - The socket sends through a NIC. Once the socket counts no packet, none exists.
//! - The peer runs on this kernel, and has mapped the streams' [`Revocation`]. It then reads no
//!   packet of the link after the pages are taken back, wherever that packet has waited.
//!
//! On any other path, such as from a container's veth to another host, streams copy.

use crate::neighbour::Flow;
use crate::revocation_flags::RevocationFlags;
use crate::socket::{self, Connected};
use memmap2::MmapRaw;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, memfd_create};
use std::collections::VecDeque;
use std::fs::{self, File};
use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant};
use std::{io, thread};

/// Where a process on the same kernel finds a [`Revocation`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Location {
    pub process: u32,
    pub descriptor: u32,
}

/// A page that both ends of a link map, on which the sender says that its memory is void.
pub struct Revocation(MmapRaw);

impl Revocation {
    fn name(link: u128) -> String {
        format!("weft-link-{link:032x}")
    }

    /// The sender's. The peer can find it at the location for as long as the file is open.
    pub fn create(link: u128) -> io::Result<(Self, File, Location)> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = File::from(memfd_create(Self::name(link), flags)?);
        file.set_len(size_of::<RevocationFlags>() as u64)?;
        fcntl_add_seals(&file, SealFlags::SHRINK)?;
        let location =
            Location { process: std::process::id(), descriptor: file.as_raw_fd() as u32 };
        Ok((Self(MmapRaw::map_raw(&file)?), file, location))
    }

    /// The receiver's, if the sender is a process that this one can see.
    pub fn find(link: u128, Location { process, descriptor }: Location) -> Option<Self> {
        let path = format!("/proc/{process}/fd/{descriptor}");
        // Any caller can name a location, so nothing else that it names may be opened.
        if fs::read_link(&path).ok()? != *format!("/memfd:{} (deleted)", Self::name(link)) {
            return None;
        }
        let file = File::options().read(true).write(true).open(path).ok()?;
        // A page that could shrink could make this process fault.
        let is_sealed = fcntl_get_seals(&file).ok()?.contains(SealFlags::SHRINK);
        let page =
            MmapRaw::map_raw(&file).ok().filter(|it| it.len() == size_of::<RevocationFlags>());
        let found = Self(page.filter(|_| is_sealed)?);
        found.flags().set_mapped_by_peer();
        Some(found)
    }

    fn flags(&self) -> &RevocationFlags {
        // SAFETY: the mapping is as long as the flags and cannot shrink, and both ends store only
        // booleans there, atomically.
        unsafe { &*self.0.as_ptr().cast() }
    }

    /// Whether the sender has taken its pages back. If not, all that was read before is sound.
    #[inline]
    pub fn is_revoked(&self) -> bool {
        self.flags().is_revoked()
    }
}

/// What lets the streams of a link take lent pages back.
pub enum Proof {
    /// Nothing, so they copy.
    None,
    Nic,
    SharedPage(Revocation),
}

impl Proof {
    /// `peer_checks_page` is what the peer said of one stream. It looks for the page once for each.
    pub fn allows_lending(&self, peer_checks_page: bool) -> bool {
        match self {
            Self::None => false,
            Self::Nic => true,
            Self::SharedPage(page) => peer_checks_page && page.flags().is_mapped_by_peer(),
        }
    }

    /// Voids all that the peer has not read yet.
    pub fn revoke(&self) {
        if let Self::SharedPage(page) = self {
            page.flags().revoke();
        }
    }
}

struct LentPut {
    op: u32,
    /// Where it ends in the stream.
    end: u64,
    /// How much had been written when it was acknowledged, if TCP may have repeated part of it.
    repeated_before: Option<u64>,
}

/// The puts that a stream has written, and whose pages the kernel may still send.
pub struct LentPuts {
    puts: VecDeque<LentPut>,
    /// The bytes that the socket has taken.
    pub written: u64,
    /// Where the put before the oldest ends.
    released: u64,
    retransmits: u64,
    /// Packets from before here may have been sent twice.
    repeated_before: u64,
}

impl LentPuts {
    pub fn with_capacity(puts: usize) -> Self {
        let puts = VecDeque::with_capacity(puts);
        Self { puts, written: 0, released: 0, retransmits: 0, repeated_before: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.puts.is_empty()
    }

    /// The socket has just taken the last byte of the put `op`.
    pub fn push(&mut self, op: u32) {
        self.puts.push_back(LentPut { op, end: self.written, repeated_before: None });
    }

    /// Reports each put that this kernel will not read again.
    ///
    /// The receiver's word is not enough for that: if TCP's own acknowledgement is lost, the
    /// kernel sends the pages again, and a repeat may wait in a queue after the original is in.
    pub fn release(&mut self, socket: RawFd, mut sent: impl FnMut(u32)) {
        if self.puts.is_empty() {
            return;
        }
        let acknowledged = self.written.saturating_sub(socket::unacknowledged(socket));
        if self.puts[0].end > acknowledged {
            return;
        }
        let retransmits = socket::retransmits(socket);
        if std::mem::replace(&mut self.retransmits, retransmits) != retransmits {
            self.repeated_before = self.written;
        }
        while let Some(put) = self.puts.front_mut().filter(|put| put.end <= acknowledged) {
            // A socket's packets leave in order, so the repeats are gone once a later one is in.
            if self.released < self.repeated_before
                && acknowledged <= *put.repeated_before.get_or_insert(self.written)
                && socket::has_packets_out(socket)
            {
                return;
            }
            self.released = put.end;
            sent(put.op);
            self.puts.pop_front();
        }
    }
}

/// A working interface has sent what it held for a socket within this time.
const DRAIN_TIME: Duration = Duration::from_millis(20);

/// Takes back the pages that some sockets were lent. Dropping it waits until they are back.
pub struct Retraction {
    /// A flow is taken when its packets are displaced, which is tried once.
    lenders: Vec<(Connected, Option<Flow>)>,
    since: Instant,
}

impl Retraction {
    pub fn begin() -> Self {
        Self { lenders: Vec::new(), since: Instant::now() }
    }

    /// Resets `lender`, which drops what TCP had queued. The layers below may hold more.
    pub fn add(&mut self, lender: Connected) {
        let flow = Flow::of(&lender);
        socket::reset(&lender);
        self.lenders.push((lender, flow));
    }

    pub fn is_complete(&mut self) -> bool {
        self.lenders.retain_mut(|(socket, flow)| {
            let is_held = || socket::has_packets_out(socket.as_raw_fd());
            if let Some(flow) = flow.take_if(|_| self.since.elapsed() > DRAIN_TIME && is_held()) {
                // It only shortens the wait. The socket's own count is the proof.
                let _ = flow.displace(socket);
            }
            is_held()
        });
        self.lenders.is_empty()
    }
}

impl Drop for Retraction {
    fn drop(&mut self) {
        while !self.is_complete() {
            thread::sleep(Duration::from_micros(100));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use socket2::Domain;
    use std::net::{SocketAddr, TcpListener};
    use weft_testing::hosts::{Host, isolated};

    #[test]
    fn packets_that_wait_for_a_neighbour_do_not_hold_up_a_retraction() {
        isolated(|| {
            for (peer_address, is_pinned) in
                [("10.77.0.2:7000", true), ("10.77.0.2:7000", false), ("[fd00::2]:7000", true)]
            {
                let [host, peer] = Host::pair(1);
                peer.sh("ip address add fd00::2/64 dev rail0 nodad");
                host.sh("ip address add fd00::1/64 dev rail0 nodad");
                let peer_address: SocketAddr = peer_address.parse().unwrap();
                peer.enter();
                let _listener = TcpListener::bind(peer_address).unwrap();
                host.enter();
                let lender = socket::open(Domain::for_address(peer_address)).unwrap();
                lender.bind_device(is_pinned.then_some(b"rail0")).unwrap();
                lender.connect(&peer_address.into()).unwrap();

                // The kernel would ask for longer than any test may run.
                for table in ["arp_cache", "ndisc_cache"] {
                    host.sh(&format!("ip ntable change name {table} dev rail0 retrans 600000"));
                }
                peer.sh("ip address flush dev rail0");
                host.sh("ip neighbour flush dev rail0");
                lender.send(&[0; 8000]).unwrap();
                let mut retraction = Retraction::begin();
                retraction.add(lender);
                assert!(socket::has_packets_out(retraction.lenders[0].0.as_raw_fd()));

                thread::sleep(2 * DRAIN_TIME);
                let is_complete = retraction.is_complete();
                host.sh("ip link delete rail0");
                assert!(is_complete, "{peer_address}, pinned: {is_pinned}");
            }
        });
    }

    #[test]
    fn a_page_is_found_only_under_the_name_of_its_link() {
        let (page, file, location) = Revocation::create(7).unwrap();
        let sender = Proof::SharedPage(page);
        let elsewhere = Location { descriptor: 0, ..location };
        assert!(Revocation::find(8, location).or(Revocation::find(7, elsewhere)).is_none());
        assert!(!sender.allows_lending(true));
        let receiver = Revocation::find(7, location).unwrap();
        drop(file);
        assert!(!sender.allows_lending(false));
        assert!(sender.allows_lending(true) && !receiver.is_revoked());
        sender.revoke();
        assert!(receiver.is_revoked());
    }
}
