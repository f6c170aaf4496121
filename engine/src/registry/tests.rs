use super::*;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::without_provenance_mut;
use std::sync::Weak;
use std::{io, ops};
use weft_core::Device;
use weft_core::fabric::Tuning;
use weft_sim::{Key, Network, Sim};

type Addresses = ops::Range<usize>;
type Origin<'a> = (MemoryKind, Option<BorrowedFd<'a>>);

const WHOLE: Addresses = 0x1000..0x9000;
const PART: Addresses = 0x2000..0x3000;
const HOST: Origin = (MemoryKind::Host, None);
/// References are made for device 0 alone.
const SPARE: DeviceId = 1;

struct Rig {
    fabric: Sim,
    registry: Registry<Key>,
}

impl Rig {
    fn new(shares_keys: bool) -> Self {
        let mut devices = ["sim0", "sim1"].map(Device::new);
        devices.iter_mut().for_each(|device| (device.cuda, device.dmabuf) = (true, true));
        let fabric = Sim::new(&Network::instant(), devices.into(), Tuning::new(0, 1 << 20));
        let fabric = if shares_keys { fabric.with_keys() } else { fabric };
        Self { fabric, registry: Registry::default() }
    }

    fn acquire(&self, range: Addresses, (kind, fd): Origin<'_>) -> MrRef<Key> {
        let (address, dmabuf) =
            (without_provenance_mut(range.start), fd.map(|fd| DmaBuf { fd, offset: 0 }));
        let memory = Memory { address, len: range.len(), kind, dmabuf };
        // SAFETY: this fabric touches memory only to move a message.
        *unsafe { self.registry.acquire(&self.fabric, &[0], memory) }.unwrap()
    }

    fn release(&self, reference: MrRef<Key>) {
        self.registry.release(&self.fabric, reference);
    }

    /// What the key for a new request was made for, and its identity.
    fn key(&self, reference: &MrRef<Key>, device: DeviceId) -> (Addresses, Weak<()>) {
        let key = reference.registration.key(&self.fabric, device).unwrap();
        (key.range().unwrap(), key.life())
    }
}

/// Runs `test` for host memory, CUDA pointers and dma-bufs.
fn in_each_way(test: impl Fn(&Rig, Origin<'_>)) {
    let (dmabuf, _) = io::pipe().unwrap();
    for way in [HOST, (MemoryKind::Cuda, None), (MemoryKind::Cuda, Some(dmabuf.as_fd()))] {
        test(&Rig::new(true), way);
    }
}

#[test]
fn a_part_borrows_the_key_of_the_whole_and_nothing_else_does() {
    in_each_way(|rig, way| {
        let whole = rig.acquire(WHOLE, way);
        for part in [PART, WHOLE, 0x1000..0x1001, 0x8fff..0x9000] {
            let part = rig.acquire(part, way);
            assert!(rig.key(&part, 0).1.ptr_eq(&rig.key(&whole, 0).1));
        }
        for other in [0xfff..0x2000, 0x8000..0x9001, 0x9000..0xa000, 0x800..0xb000] {
            assert_eq!(rig.key(&rig.acquire(other.clone(), way), 0).0, other);
        }
    });
}

#[test]
fn a_part_admits_only_its_own_bytes() {
    let rig = Rig::new(true);
    let (_whole, part) = (rig.acquire(WHOLE, HOST), rig.acquire(PART, HOST));
    let address = without_provenance_mut(PART.start);
    let buffer = Buffer { address, len: 0, tag: 0, region: Some(part.region()) };
    // SAFETY: the region names a live reference.
    let admits = |len| unsafe { check(&rig.fabric, &buffer, len) }.is_ok();
    assert!(admits(PART.len()) && !admits(PART.len() + 1));
}

#[test]
fn a_whole_that_was_deregistered_is_never_served_again() {
    in_each_way(|rig, way| {
        let (whole, part) = (rig.acquire(WHOLE, way), rig.acquire(PART, way));
        let (_, old) = rig.key(&whole, 0);
        rig.release(whole);
        // All but the part may now be mapped to other pages.
        assert_eq!([0, SPARE].map(|device| rig.key(&part, device).0), [PART, PART]);
        for range in [0x4000..0x5000, 0x2000..0x4000, PART, WHOLE] {
            let reference = rig.acquire(range.clone(), way);
            let (made_for, key) = rig.key(&reference, 0);
            assert!(made_for == range && !key.ptr_eq(&old), "{range:x?}");
            rig.release(reference);
        }
        assert_eq!(old.strong_count(), 1, "a request under way may still use it");
        let (_, own) = rig.key(&part, 0);
        rig.release(part);
        assert_eq!((old.strong_count(), own.strong_count()), (0, 0));
    });
}

#[test]
fn a_whole_serves_until_its_last_reference_and_its_key_ends_with_that() {
    in_each_way(|rig, way| {
        let [first, second] = [WHOLE; 2].map(|range| rig.acquire(range, way));
        rig.release(first);
        let part = rig.acquire(PART, way);
        let (made_for, key) = rig.key(&part, 0);
        rig.release(part);
        assert_eq!((made_for, key.strong_count()), (WHOLE, 1));
        rig.release(second);
        assert_eq!(key.strong_count(), 0);
    });
}

#[test]
fn no_key_is_lent_to_another_kind_of_memory_or_without_the_fabrics_leave() {
    let (rig, (dmabuf, _)) = (Rig::new(true), io::pipe().unwrap());
    let ways = [HOST, (MemoryKind::Cuda, None), (MemoryKind::Cuda, Some(dmabuf.as_fd()))];
    // Each is a part of those before it.
    for (inset, way) in ways.into_iter().enumerate() {
        let range = WHOLE.start + inset..WHOLE.end;
        assert_eq!(rig.key(&rig.acquire(range.clone(), way), 0).0, range);
    }
    let rig = Rig::new(false);
    let (_whole, part) = (rig.acquire(WHOLE, HOST), rig.acquire(PART, HOST));
    assert_eq!(rig.key(&part, 0).0, PART);
}

#[test]
fn a_forked_child_does_not_keep_a_dmabuf() {
    let (rig, (dmabuf, _)) = (Rig::new(true), io::pipe().unwrap());
    let reference = rig.acquire(WHOLE, (MemoryKind::Cuda, Some(dmabuf.as_fd())));
    drop(dmabuf);
    let kept = reference.registration.dmabuf.as_ref().unwrap().0.as_raw_fd();
    // SAFETY: the child makes one system call, and leaves through `_exit`.
    unsafe {
        let is_open = || libc::fcntl(kept, libc::F_GETFD) >= 0;
        let child = libc::fork();
        if child == 0 {
            libc::_exit(is_open().into());
        }
        let mut status = -1;
        libc::waitpid(child, &mut status, 0);
        assert_eq!((status, is_open()), (0, true));
    }
}
