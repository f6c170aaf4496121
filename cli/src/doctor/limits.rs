//! The limits of this process and of the kernel's socket buffers.

use super::findings::{Findings, Level, Topic::Limits};
use crate::sweep::MAX_BYTES;
use crate::text::size;
use std::fs;
use weft_core::Env;
use weft_core::settings::Bytes;

/// All-to-all takes a few sockets for each peer and channel.
const ENOUGH_DESCRIPTORS: u64 = 16_384;
/// The kernel's default ceiling for a send buffer, which fills 100 Gbit/s over 300 µs.
const ENOUGH_BUFFER: usize = 4 << 20;

pub fn examine(env: &Env, transport: Option<&str>, findings: &mut Findings) {
    let limit = |resource| {
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: the pointer is to a local.
        unsafe { libc::getrlimit(resource, &mut limit) };
        limit
    };
    let locked = limit(libc::RLIMIT_MEMLOCK).rlim_cur;
    if locked == libc::RLIM_INFINITY {
        findings.add(Limits, Level::Ok, "memlock", "unlimited");
    } else {
        let pins = transport.is_some_and(|name| name != "tcp");
        let (level, effect) = match pins {
            true => (Level::Warning, "so registering NCCL's buffers can fail"),
            false => (Level::Note, "which limits RDMA but not TCP"),
        };
        findings
            .add(Limits, level, "memlock", format!("{}, {effect}", size(locked as usize)))
            .remedy(
                "for RDMA, use `ulimit -l unlimited`, Docker's --ulimit memlock=-1, or \
             LimitMEMLOCK=infinity in the unit that starts the job",
            );
    }

    let libc::rlimit { rlim_cur: soft, rlim_max: hard } = limit(libc::RLIMIT_NOFILE);
    let descriptors = format!("{soft}, which NCCL can raise to {hard}");
    if hard >= ENOUGH_DESCRIPTORS {
        findings.add(Limits, Level::Ok, "descriptors", descriptors);
    } else {
        findings
            .add(Limits, Level::Warning, "descriptors", descriptors + ", too few for large jobs")
            .remedy("use `ulimit -n 65536`, or Docker's --ulimit nofile=65536");
    }

    for (buffer, variable, side) in
        [("send", "NCCL_SOCKET_SNDBUF", 'w'), ("receive", "NCCL_SOCKET_RCVBUF", 'r')]
    {
        let subject = format!("socket {buffer} buffers");
        let fixed = env.read::<Bytes<1, MAX_BYTES>>(variable, "").ok();
        // A fixed size has a ceiling of its own, and turns the kernel's sizing off.
        let name = if fixed.is_some() {
            format!("net.core.{side}mem_max")
        } else {
            format!("net.ipv4.tcp_{side}mem")
        };
        let Some(most) = sysctl(&name) else {
            findings.add(Limits, Level::Note, subject, format!("{name} cannot be read here"));
            continue;
        };
        let reason = format!("up to {}, by {name}", size(most));
        match fixed {
            Some(Bytes(wanted)) if wanted > most => findings
                .add(Limits, Level::Warning, subject, format!("{reason}, below {variable}"))
                .remedy(format!("unset {variable}, or run `sysctl -w {name}={wanted}`")),
            None if most < ENOUGH_BUFFER => findings
                .add(Limits, Level::Warning, subject, format!("{reason}, too small for fast links"))
                .remedy(format!("run `sysctl -w {name}='4096 131072 16777216'`")),
            _ => _ = findings.add(Limits, Level::Ok, subject, reason),
        }
    }
}

/// The last number of a kernel setting.
fn sysctl(name: &str) -> Option<usize> {
    let text = fs::read_to_string(format!("/proc/sys/{}", name.replace('.', "/"))).ok()?;
    text.split_whitespace().last()?.parse().ok()
}
