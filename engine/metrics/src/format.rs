//! The stored format. Integers are little-endian, times are microseconds, and a name is up to 255
//! bytes after their count.
//!
//! ```text
//! page = "WEFTSTAT" version:u32 body_len:u32 checksum:u64 body (leftovers of longer bodies)
//! body = pid:u32 rank:u32 unix_time:u64 transport:name peer*
//! peer = name send:flow receive:flow rails:u8 (device:name u64*14)*
//! flow = u64*8 cause:u8 [time:u64 after_messages:u64]
//! ```
//!
//! Version 2 is still read. Its rails lack the last three numbers.
//!
//! The writer never waits for a reader. A read that overlaps a write fails the checksum.
#![forbid(unsafe_code)]

use crate::{Cause, Flow, Peer, Rail, Snapshot, Wait};
use std::time::{Duration, SystemTime, UNIX_EPOCH};
use weft_core::wire::{Field, Reader, Writer};
use weft_core::{Result, error};

const MAGIC: [u8; 8] = *b"WEFTSTAT";
const VERSION: u32 = 3;
const OLDEST_VERSION: u32 = 2;
const HEADER: usize = 24;
const NO_RANK: u32 = u32::MAX;

/// Writes snapshots. It allocates only for one that is larger than any before.
pub struct Encoder(Vec<u8>);

impl Default for Encoder {
    fn default() -> Self {
        Self(Vec::with_capacity(16 << 10))
    }
}

impl Encoder {
    /// Starts a snapshot of this process, now.
    pub fn begin(&mut self, rank: Option<u32>, transport: &str) {
        self.0.clear();
        self.put([0; HEADER]).put(std::process::id()).put(rank.unwrap_or(NO_RANK));
        self.put(micros(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()));
        self.name(transport);
    }

    /// Adds a peer, with at most 255 of its rails.
    pub fn peer<'a>(
        &mut self,
        name: &str,
        [send, receive]: &[Flow; 2],
        rails: impl Iterator<Item = (&'a str, &'a Rail)>,
    ) {
        self.name(name).flow(send).flow(receive);
        let count_at = self.0.len();
        self.put(0u8);
        for (device, rail) in rails.take(u8::MAX.into()) {
            self.0[count_at] += 1;
            self.name(device).put(rail.sent_bytes).put(rail.received_bytes).put(rail.retransmits);
            self.put(rail.reconnects).put(rail.losses).put(rail.failovers);
            self.put(rail.links_up).put(rail.links_down);
            self.put(rail.links_slow).put(rail.links_lossy).put(rail.links_mtu);
            self.put(rail.bytes_before_compression).put(rail.bytes_after_compression);
            self.put(rail.corrupt_frames);
        }
    }

    /// The bytes of the snapshot that was begun.
    pub fn finish(&mut self) -> &[u8] {
        let (header, body) = self.0.split_at_mut(HEADER);
        Writer::new(header).put(MAGIC).put(VERSION).put(body.len() as u32).put(checksum(body));
        &self.0
    }

    fn flow(&mut self, flow: &Flow) -> &mut Self {
        self.put(flow.messages).put(flow.bytes).put(flow.failures);
        self.put(micros(flow.waiting_for_peer)).put(micros(flow.on_the_wire));
        self.put(flow.connections).put(flow.pending).put(flow.pending_bytes);
        match flow.oldest {
            Some(wait) => {
                self.put(wait.cause as u8).put(micros(wait.time)).put(wait.after_messages)
            }
            None => self.put(0u8),
        }
    }

    fn name(&mut self, name: &str) -> &mut Self {
        let len = name.floor_char_boundary(u8::MAX.into());
        self.put(len as u8).0.extend_from_slice(&name.as_bytes()[..len]);
        self
    }

    fn put<T: Field>(&mut self, field: T) -> &mut Self {
        let start = self.0.len();
        self.0.resize(start + T::SIZE, 0);
        field.store(&mut self.0[start..]);
        self
    }
}

fn micros(time: Duration) -> u64 {
    time.as_micros().try_into().unwrap_or(u64::MAX)
}

/// Each step is a bijection of the sum, so a change to one word always shows.
fn checksum(body: &[u8]) -> u64 {
    let step =
        |sum: u64, word: u64| (sum ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29);
    let (words, tail) = body.as_chunks();
    let words = words.iter().map(|&word| u64::from_le_bytes(word));
    words.chain(tail.iter().map(|&byte| byte.into())).fold(body.len() as u64, step)
}

/// Reads a page, whatever its bytes. `None` means that it was caught in the middle of a write.
///
/// No two peers of the result have the same name, and no two rails of a peer.
pub fn decode(page: &[u8]) -> Result<Option<Snapshot>> {
    let Some((header, rest)) = page.split_at_checked(HEADER) else { return Ok(None) };
    let mut header = Reader::new(header);
    if header.get::<[u8; 8]>()? != MAGIC {
        return Err(error!(Argument, "it is not a snapshot of Weft's"));
    }
    let (version, len, sum): (u32, u32, u64) = (header.get()?, header.get()?, header.get()?);
    if !(OLDEST_VERSION..=VERSION).contains(&version) {
        return Err(error!(
            Usage,
            "its format has version {version}, and this program reads versions {OLDEST_VERSION} to \
             {VERSION}; use the weft program that came with the job's plugin"
        ));
    }
    // A fuzzer would never get past the checksum.
    let whole = rest.get(..len as usize).filter(|body| cfg!(fuzzing) || checksum(body) == sum);
    let malformed = |_| error!(Argument, "its snapshot is malformed");
    whole.map(|body| snapshot(&mut Reader::new(body), version).map_err(malformed)).transpose()
}

fn snapshot(reader: &mut Reader<'_>, version: u32) -> Result<Snapshot> {
    let (pid, rank) = (reader.get()?, Some(reader.get()?).filter(|&rank| rank != NO_RANK));
    let (time, transport) = (UNIX_EPOCH + duration(reader)?, name(reader)?);
    let mut peers = Vec::new();
    while !reader.rest().is_empty() {
        peers.push(peer(reader, version)?);
    }
    peers.sort_by(|a, b| a.name.cmp(&b.name));
    peers.dedup_by(|a, b| a.name == b.name);
    Ok(Snapshot { pid, rank, transport, time, peers })
}

fn peer(reader: &mut Reader<'_>, version: u32) -> Result<Peer> {
    let mut peer =
        Peer { name: name(reader)?, send: flow(reader)?, receive: flow(reader)?, rails: vec![] };
    for _ in 0..reader.get::<u8>()? {
        peer.rails.push((name(reader)?, rail(reader, version)?));
    }
    peer.rails.sort_by(|a, b| a.0.cmp(&b.0));
    peer.rails.dedup_by(|a, b| a.0 == b.0);
    Ok(peer)
}

fn flow(reader: &mut Reader<'_>) -> Result<Flow> {
    Ok(Flow {
        messages: reader.get()?,
        bytes: reader.get()?,
        failures: reader.get()?,
        waiting_for_peer: duration(reader)?,
        on_the_wire: duration(reader)?,
        connections: reader.get()?,
        pending: reader.get()?,
        pending_bytes: reader.get()?,
        oldest: wait(reader)?,
    })
}

fn wait(reader: &mut Reader<'_>) -> Result<Option<Wait>> {
    let cause = match reader.get::<u8>()? {
        0 => return Ok(None),
        1 => Cause::Peer,
        2 => Cause::Wire,
        3 => Cause::Path,
        other => return Err(error!(Argument, "there is no cause {other}")),
    };
    Ok(Some(Wait { cause, time: duration(reader)?, after_messages: reader.get()? }))
}

fn rail(reader: &mut Reader<'_>, version: u32) -> Result<Rail> {
    let mut rail = Rail {
        sent_bytes: reader.get()?,
        received_bytes: reader.get()?,
        retransmits: reader.get()?,
        reconnects: reader.get()?,
        losses: reader.get()?,
        failovers: reader.get()?,
        links_up: reader.get()?,
        links_down: reader.get()?,
        links_slow: reader.get()?,
        links_lossy: reader.get()?,
        links_mtu: reader.get()?,
        ..Rail::default()
    };
    if version >= 3 {
        rail.bytes_before_compression = reader.get()?;
        rail.bytes_after_compression = reader.get()?;
        rail.corrupt_frames = reader.get()?;
    }
    Ok(rail)
}

fn duration(reader: &mut Reader<'_>) -> Result<Duration> {
    reader.get().map(Duration::from_micros)
}

fn name(reader: &mut Reader<'_>) -> Result<String> {
    Ok(String::from_utf8_lossy(reader.counted()?).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every field differs from every other, and from the same field under another `base`.
    fn sample(base: u64) -> Peer {
        let time = |offset| Duration::from_micros(base + offset);
        let send = Flow {
            messages: base,
            bytes: base + 1,
            failures: base + 2,
            waiting_for_peer: time(3),
            on_the_wire: time(4),
            connections: base + 5,
            pending: base + 6,
            pending_bytes: base + 7,
            oldest: Some(Wait { time: time(8), after_messages: base + 9, cause: Cause::Path }),
        };
        let rail = Rail {
            sent_bytes: base + 10,
            received_bytes: base + 11,
            retransmits: base + 12,
            reconnects: base + 13,
            losses: base + 14,
            failovers: base + 15,
            links_up: base + 16,
            links_down: base + 17,
            links_slow: base + 18,
            links_lossy: base + 19,
            links_mtu: base + 20,
            bytes_before_compression: base + 21,
            bytes_after_compression: base + 22,
            corrupt_frames: base + 23,
        };
        let rails = vec![("eth0".into(), rail), ("eth1".into(), Rail::default())];
        Peer { name: "hôte:7".into(), send, receive: Flow::default(), rails }
    }

    fn encode(peers: &[Peer]) -> Encoder {
        let mut encoder = Encoder::default();
        encoder.begin(Some(3), "tcp");
        for peer in peers {
            let rails = peer.rails.iter().map(|(device, rail)| (device.as_str(), rail));
            encoder.peer(&peer.name, &[peer.send, peer.receive], rails);
        }
        encoder
    }

    #[test]
    fn a_snapshot_reads_back_whatever_follows_it() {
        let page = [encode(&[sample(100)]).finish(), b"leftovers"].concat();
        let read = decode(&page).unwrap().unwrap();
        assert_eq!((read.pid, read.rank, &*read.transport), (std::process::id(), Some(3), "tcp"));
        assert_eq!(read.peers, [sample(100)]);
    }

    #[test]
    fn a_mixture_of_two_snapshots_is_never_read() {
        let [old, new] = [100, 900].map(|base| encode(&[sample(base)]).finish().to_vec());
        for cut in 0..new.len() {
            let page = [&new[..cut], &old[cut..]].concat();
            assert_eq!(decode(&page).unwrap().is_some(), page == old || page == new, "at {cut}");
            assert_eq!(decode(&new[..cut]).unwrap(), None);
        }
    }

    #[test]
    fn a_body_that_is_cut_short_is_refused_despite_its_checksum() {
        let (empty, whole) = (encode(&[]).0.len(), encode(&[sample(1)]).0);
        for cut in HEADER..whole.len() {
            let read = decode(Encoder(whole[..cut].to_vec()).finish());
            assert_eq!(read.is_ok(), cut == empty, "at {cut}");
        }
    }

    #[test]
    fn a_page_of_version_2_is_read_with_nothing_compressed() {
        let rail = Rail { sent_bytes: 1, links_mtu: 2, ..Rail::default() };
        let peers = [Peer { rails: vec![("eth0".into(), rail)], ..sample(1) }];
        let mut encoder = encode(&peers);
        encoder.0.truncate(encoder.0.len() - 3 * size_of::<u64>());
        let mut page = encoder.finish().to_vec();
        page[MAGIC.len()] = 2;
        assert_eq!(decode(&page).unwrap().unwrap().peers, peers);
    }

    #[test]
    fn another_version_is_refused_with_both_numbers() {
        let mut page = encode(&[]).finish().to_vec();
        page[MAGIC.len()] = 9;
        let error = decode(&page).unwrap_err().to_string();
        assert!(error.contains("has version 9, and this program reads versions 2 to 3"), "{error}");
    }

    #[test]
    fn names_are_cut_between_characters_and_stay_unique() {
        let named = |end: &str| Peer { name: "é".repeat(128) + end, ..sample(1) };
        let read = decode(encode(&[named("a"), named("b")]).finish()).unwrap().unwrap();
        assert_eq!(read.peers, [Peer { name: "é".repeat(127), ..sample(1) }]);
    }
}
