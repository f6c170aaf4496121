//! Under LL and LL128 the GPU spins on flags inside the receive buffer and never waits for `test`.
//! Here a thread plays the GPU, against the shipped file.

use crate::lend_pages;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::thread;
use weft_conformance::Pages;
use weft_testing::hosts::{Host, isolated_with};
use weft_testing::traffic::{PATIENCE, Place, connect, lend};

/// LL sends up to 64 KiB, and LL128 up to 600 KiB.
const SIZES: [usize; 5] = [128, 16 << 10, 32 << 10, 64 << 10, 600 << 10];
const WORDS_IN_LINE: usize = 16;

/// NCCL uses LL128 on host memory only if it is asked to, and only then does Weft promise its order.
const WITH_LL128: (&str, &str) = ("NCCL_PROTO", "LL,LL128");

fn size_of_message(message: usize) -> usize {
    let has_ll128 = std::env::var_os(WITH_LL128.0).is_some();
    SIZES[message % (SIZES.len() - usize::from(!has_ll128))]
}

fn word(message: usize, index: usize) -> u64 {
    // As in LL, the upper half of every word is a flag. As in LL128, so is each line's last word.
    (message as u64 + 1) << 32 | (index * 31 + message) as u32 as u64
}

/// Waits for each line's flag, in a different order for each message, and checks its data at once.
fn watch(words: &[AtomicU64], message: usize) {
    let (start, lines) = (std::time::Instant::now(), size_of_message(message) / 8 / WORDS_IN_LINE);
    for line in
        (0..lines).map(|line| if message.is_multiple_of(2) { line } else { lines - 1 - line })
    {
        let (first, last) = (line * WORDS_IN_LINE, (line + 1) * WORDS_IN_LINE - 1);
        let mut spins = 0u32;
        while words[last].load(Ordering::Acquire) >> 32 != word(message, last) >> 32 {
            spins = spins.wrapping_add(1);
            if spins.is_multiple_of(20_000) {
                assert!(start.elapsed() < PATIENCE, "message {message} did not come");
                thread::yield_now();
            }
        }
        for index in (first..=last).rev() {
            assert_eq!(
                words[index].load(Ordering::Relaxed),
                word(message, index),
                "word {index} of message {message}"
            );
        }
    }
}

fn spin_on_flags(rails: usize, messages: usize, mut before: impl FnMut(&Host, usize)) {
    let hosts = Host::pair(rails);
    let plugins = hosts.each_ref().map(Host::plugin);
    let (sender, receiver) =
        connect(Place(&hosts[0], &plugins[0], 0), Place(&hosts[1], &plugins[1], 0)).unwrap();
    let pages = ManuallyDrop::new(Pages::new(600 << 10).unwrap());
    let (room, watched) = (lend_pages(&pages, 600 << 10), AtomicUsize::new(0));
    // SAFETY: the pages are aligned and never unmapped.
    let words =
        unsafe { std::slice::from_raw_parts(room.address.cast::<AtomicU64>(), room.len / 8) };
    thread::scope(|scope| {
        let gpu = scope.spawn(|| {
            for message in 0..messages {
                watch(words, message);
                watched.store(message + 1, Ordering::Release);
            }
        });
        for message in 0..messages {
            let len = size_of_message(message);
            let mut source: Vec<u64> = (0..len / 8).map(|index| word(message, index)).collect();
            let source = weft_core::transport::Buffer {
                address: source.as_mut_ptr().cast(),
                len,
                ..lend(&mut [])
            };
            hosts[1].enter();
            // SAFETY: the pages are never unmapped.
            let mut receive = unsafe { receiver.receive(&[room]) }.unwrap();
            let (mut send, mut sent) = (None, false);
            before(&hosts[1], message);
            while !sent || receive.is_some() || watched.load(Ordering::Acquire) <= message {
                hosts[0].enter();
                match send {
                    // SAFETY: the source lives until the send is done.
                    None => send = unsafe { sender.send(&source) }.unwrap(),
                    Some(request) => {
                        sent = sent || sender.test(request, &mut [0; _]).unwrap().is_some()
                    }
                }
                hosts[1].enter();
                receive.take_if(|request| receiver.test(*request, &mut [0; _]).unwrap().is_some());
                assert!(!gpu.is_finished() || watched.load(Ordering::Acquire) == messages);
                thread::yield_now();
            }
        }
    });
}

fn with_workers(command: &mut std::process::Command) {
    // A size that is no multiple of a line shows whether cuts are rounded.
    command
        .envs([WITH_LL128])
        .env("WEFT_TCP_WORKERS", "2")
        .env("WEFT_TCP_CHUNK", "20004")
        .env("WEFT_TCP_INLINE_LIMIT", "17000");
}

#[test]
fn no_flag_shows_before_its_data() {
    isolated_with(with_workers, || spin_on_flags(1, 400, |_, _| {}));
}

#[test]
fn no_flag_of_ll_shows_before_its_data_with_no_settings() {
    isolated_with(|_| {}, || spin_on_flags(1, 400, |_, _| {}));
}

#[test]
fn no_flag_shows_before_its_data_when_compressed_and_encrypted() {
    let transforming = |command: &mut std::process::Command| {
        with_workers(command);
        command
            .env("WEFT_COMPRESSION", "on")
            .env("WEFT_KEY_FILE", crate::encryption::key_file('a'));
    };
    isolated_with(transforming, || spin_on_flags(1, 400, |_, _| {}));
}

#[test]
fn no_flag_shows_before_its_data_without_workers() {
    let alone = |command: &mut std::process::Command| {
        with_workers(command);
        command.envs(crate::NO_WORKERS.iter().copied());
    };
    isolated_with(alone, || spin_on_flags(1, 400, |_, _| {}));
}

#[test]
fn no_flag_shows_before_its_data_in_short_pieces() {
    let large_host = |command: &mut std::process::Command| {
        command.envs(crate::SHORT_PIECES.iter().copied()).envs([WITH_LL128]);
    };
    isolated_with(large_host, || spin_on_flags(1, 200, |_, _| {}));
}

#[test]
fn no_flag_shows_before_its_data_across_failovers() {
    isolated_with(with_workers, || {
        spin_on_flags(2, 300, |host, message| match message {
            // Each loss strikes with a long message about to be sent.
            99 => host.set_deaf("rail0", true),
            150 => host.set_deaf("rail0", false),
            199 => host.set_deaf("rail1", true),
            _ => {}
        });
    });
}
