//! Many calls in flight, and ranks that are out of step.

use crate::rig::{Sums, enabled, finish_all, group, start_all, wait};
use weft_collectives::pipeline::Ticket;

/// NCCL does not test while a call is declined, so none of the 64 that it may have in flight can be.
#[test]
fn calls_are_declined_only_far_beyond_what_nccl_has_in_flight() {
    enabled(&[], || {
        let group = group(3);
        let sums = Sums::prepare(&group, 0, &[40 << 10; Ticket::LIMIT + 1]);
        let (held, extra) = sums.calls.split_at(Ticket::LIMIT);
        let requests = start_all(&group, held);
        assert!(held.len() >= 64 && !requests.concat().iter().any(|request| request.is_null()));
        assert!(start_all(&group, extra).concat().iter().all(|request| request.is_null()));
        finish_all(&group, held, &requests);
        finish_all(&group, extra, &start_all(&group, extra));
        sums.verify(&group);
    });
}

#[test]
fn testing_the_newest_call_advances_the_older_ones() {
    enabled(&[], || {
        let group = group(4);
        let sums = Sums::prepare(&group, 0, &[[600 << 10, 512, 64 << 10]; 4].concat());
        let mut requests = start_all(&group, &sums.calls);
        let mut newest_first = sums.calls.clone();
        newest_first.reverse();
        requests.iter_mut().for_each(|requests| requests.reverse());
        finish_all(&group, &newest_first, &requests);
        sums.verify(&group);
    });
}

#[test]
fn nothing_finishes_before_a_late_rank_and_everything_after_it() {
    enabled(&[], || {
        let group = group(5);
        for late in 0..group.len() {
            let sums = Sums::prepare(&group, late, &[[96 << 10, 1024]; 8].concat());
            let start = |rank: usize| start_all(&group[rank..=rank], &sums.calls).remove(0);
            let early = || (0..group.len()).filter(|&rank| rank != late);
            let mut requests: Vec<_> = early().map(start).collect();
            let mut polls = 0..200;
            wait(|| {
                for (rank, requests) in early().zip(&requests) {
                    assert_eq!(group[rank].test(requests[0]), Ok(None));
                }
                polls.next().is_none()
            });
            requests.insert(late, start(late));
            finish_all(&group, &sums.calls, &requests);
            sums.verify(&group);
        }
    });
}

#[test]
fn a_rank_may_close_as_soon_as_its_own_call_is_done() {
    enabled(&[], || {
        for (ranks, len) in [(5, 512), (5, 1 << 20), (6, 512), (6, 1 << 20)] {
            let mut group = group(ranks);
            let sums = Sums::prepare(&group, 0, &[len]);
            let requests = start_all(&group, &sums.calls).concat();
            wait(|| {
                for (rank, &request) in group.iter_mut().zip(&requests) {
                    if !rank.comm.is_null() && rank.test(request).unwrap().is_some() {
                        (0..2).for_each(|which| rank.deregister(which));
                        rank.close();
                    }
                }
                group.iter().all(|rank| rank.comm.is_null())
            });
            sums.verify(&group);
        }
    });
}
