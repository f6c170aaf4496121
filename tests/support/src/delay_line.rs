//! A cable with a delay, for kernels that have no netem: threads copy frames between two taps.

use crate::hosts::Host;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

/// More than a frame of the usual MTU.
const LONGEST_FRAME: usize = 2048;

/// Joins two hosts by interfaces `railK` with the addresses of a [pair](Host::pair). The cable
/// lasts as long as the process, which must be [`isolated`](crate::hosts::isolated).
pub fn long_cable(hosts: &[Host; 2], rail: usize, round_trip: Duration) {
    let name = format!("rail{rail}");
    let [near, far] = hosts.each_ref().map(|host| Arc::new(open_tap(host, &name)));
    delay(Arc::clone(&near), Arc::clone(&far), round_trip / 2);
    delay(far, near, round_trip / 2);
    for (number, host) in (1..).zip(hosts) {
        host.sh(&format!(
            "ip address add 10.77.{rail}.{number}/24 dev {name}; ip link set {name} up"
        ));
    }
}

fn open_tap(host: &Host, name: &str) -> File {
    host.enter();
    let tap = File::options().read(true).write(true).open("/dev/net/tun").expect("/dev/net/tun");
    // SAFETY: all zeroes are a valid `ifreq`.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name.iter_mut().zip(name.bytes()).for_each(|(to, from)| *to = from as _);
    request.ifr_ifru.ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI) as _;
    // SAFETY: this request reads and writes one `ifreq`.
    let status = unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETIFF, &raw mut request) };
    assert_eq!(status, 0, "{}", io::Error::last_os_error());
    tap
}

fn delay(source: Arc<File>, sink: Arc<File>, time: Duration) {
    let (queue, frames) = mpsc::channel();
    thread::spawn(move || {
        let mut frame = [0; LONGEST_FRAME];
        while let Ok(len) = (&*source).read(&mut frame)
            && queue.send((Instant::now() + time, frame[..len].to_vec())).is_ok()
        {}
    });
    thread::spawn(move || {
        for (due, frame) in frames {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            // An interface that is down refuses the frame, which is then lost.
            let _ = (&*sink).write(&frame);
        }
    });
}
