//! A stateful firewall that forgets a flow after some idle time, and then drops it in silence.

use super::Outcome;
use crate::job::{Connection, Job, RECEIVER, REPLACED, SENDER};
use crate::network::Network;
use crate::subject::{Kind, Subject};
use std::collections::BTreeSet;
use weft_testing::hosts::Host;

cases! {
    idle_flows_outlive_a_firewalls_memory: idle_flows_outlive_a_firewalls_memory,
    flows_that_a_firewall_forgot_are_replaced: flows_that_a_firewall_forgot_are_replaced,
}

/// Real ones wait for minutes. This is twice the longest silence that Weft allows.
const MEMORY_SECONDS: f64 = 4.0;
/// Longer than that, and shorter than the time for which idle streams stay.
const PAUSE_SECONDS: f64 = 7.0;

/// Makes a job whose receiver is behind the firewall, and leaves its connection idle.
fn idle_job(subject: &Subject) -> Result<(Job, Connection), super::Skip> {
    if subject.kind != Kind::Tcp {
        return Err("the flows of other transports are their library's or their NIC's");
    }
    let network = Network::new(subject, 1);
    let flow = "tcp sport . tcp dport";
    network.sites[RECEIVER].host.sh(&format!(
        "nft 'table inet firewall {{ \
           set known {{ type inet_service . inet_service; flags dynamic; timeout {MEMORY_SECONDS}s; }}; \
           chain rules {{ type filter hook input priority 0; \
             tcp flags & syn == syn update @known {{ {flow} }} accept; \
             {flow} @known update @known {{ {flow} }} accept; \
             meta l4proto tcp counter drop; }}; }}'"
    ));
    let mut job = Job::on(subject, network, &[]);
    let connection = job.start_traffic();
    job.drain(connection);
    Ok((job, connection))
}

fn has_dropped_a_packet(host: &Host) -> bool {
    !host.sh("nft list chain inet firewall rules").contains("counter packets 0 ")
}

fn ports(job: &Job) -> BTreeSet<String> {
    job.network.ports_of(SENDER, job.ranks[SENDER].id())
}

/// The first pause has idle data streams. By the end of the second, only the control socket is left.
fn idle_flows_outlive_a_firewalls_memory(subject: &Subject) -> Outcome {
    let (mut job, connection) = idle_job(subject)?;
    let with_streams = ports(&job);
    job.run_for(PAUSE_SECONDS);
    job.set_limit(connection, usize::MAX);
    job.await_flow(connection, REPLACED);
    assert_eq!(ports(&job), with_streams);
    assert!(with_streams.len() > 1);

    job.drain(connection);
    job.wait(crate::job::EVENTUALLY, "the streams to end", |job| ports(job).len() == 1);
    job.run_for(PAUSE_SECONDS);
    let control = ports(&job);
    job.set_limit(connection, usize::MAX);
    job.heal_and_watch(connection);
    assert!(control.is_subset(&with_streams) && control.is_subset(&ports(&job)));
    assert!(!has_dropped_a_packet(&job.network.sites[RECEIVER].host));
    assert!(job.ranks.iter().all(|rank| !rank.log().contains("WARN")));
    Ok(())
}

/// As when it restarts, or its table overflows.
fn flows_that_a_firewall_forgot_are_replaced(subject: &Subject) -> Outcome {
    let (mut job, connection) = idle_job(subject)?;
    for pause in [0.0, PAUSE_SECONDS] {
        let before = ports(&job);
        job.network.sites[RECEIVER].host.sh("nft flush set inet firewall known");
        job.run_for(pause);
        job.set_limit(connection, usize::MAX);
        job.await_flow(connection, REPLACED);
        job.drain(connection);
        assert!(ports(&job).is_disjoint(&before));
    }
    assert!(has_dropped_a_packet(&job.network.sites[RECEIVER].host));
    job.watch(0.5);
    Ok(())
}
