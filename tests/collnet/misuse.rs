//! Calls that break the contract.

use crate::rig::{Call, Plugin, Rank, check_sums, enabled, group, wait};
use std::ptr::{null_mut, without_provenance_mut};
use weft_abi::{self as abi, INVALID_ARGUMENT};
use weft_collectives::Operator;
use weft_testing::hosts::Host;

#[test]
fn bad_arguments_are_refused_and_leave_the_group_usable() {
    enabled(&[], || {
        let mut group = group(2);
        let good = Call::sum_of_u32(0, 1024);
        for call in [
            Call { at: Rank::HALF - 512, ..good },
            Call { count: usize::MAX, ..good },
            Call { operator: Operator::Average, ..good },
        ] {
            assert_eq!(group[0].start(&call), Err(INVALID_ARGUMENT), "{call:?}");
        }
        let registered = group[0].mhandles;
        for mhandle in [null_mut(), without_provenance_mut(99)] {
            group[0].mhandles[1] = mhandle;
            assert_eq!(group[0].start(&good), Err(INVALID_ARGUMENT));
        }
        group[0].mhandles = registered;
        let Rank { comm, memory, mhandles: [mhandle, _], plugin: Plugin { table, .. } } = group[0];
        let (memory, mut result) = (memory.cast(), null_mut());
        // SAFETY: each pointer is valid or null.
        let codes = unsafe {
            let (iallreduce, reg_mr) = (table.iallreduce.unwrap(), table.reg_mr.unwrap());
            [
                iallreduce(comm, memory, memory, 8, 3, 0, mhandle, mhandle, &mut result),
                iallreduce(null_mut(), memory, memory, 0, 3, 0, mhandle, mhandle, &mut result),
                iallreduce(comm, memory, memory, 0, 3, 0, mhandle, mhandle, null_mut()),
                reg_mr(comm, memory, 4096, abi::PTR_CUDA, &mut result),
                reg_mr(comm, memory, usize::MAX, abi::PTR_HOST, &mut result),
                table.test.unwrap()(null_mut(), &mut 0, null_mut()),
            ]
        };
        assert_eq!((codes, result), ([INVALID_ARGUMENT; 6], null_mut()));
        let request = group[0].start(&Call::sum_of_u32(0, 0)).unwrap();
        assert_eq!(group[0].test(request), Ok(Some(0)));
        assert_eq!(group[0].test(request), Err(abi::INVALID_USAGE));
        check_sums(&group, 0, &[1024]);
    });
}

#[test]
fn connect_refuses_a_rank_outside_the_group_and_a_listener_that_is_spent() {
    enabled(&[], || {
        let plugin = Plugin::load(&Host::current());
        let (listener, handle) = plugin.listen();
        assert_eq!(plugin.connect(&[handle], 1, listener), Err(INVALID_ARGUMENT));
        assert_eq!(plugin.connect(&[handle], 0, listener), Err(INVALID_ARGUMENT));
    });
}

#[test]
fn ranks_that_disagree_about_a_length_both_fail() {
    enabled(&[], || {
        let group = group(2);
        let long = group[0].start(&Call::sum_of_u32(0, 1024)).unwrap();
        let short = group[1].start(&Call::sum_of_u32(0, 512));
        let mut outcomes = [Ok(None); 2];
        wait(|| {
            outcomes = [group[0].test(long), short.and_then(|request| group[1].test(request))];
            outcomes.iter().all(|outcome| *outcome != Ok(None))
        });
        assert!(outcomes.iter().all(Result::is_err), "{outcomes:?}");
    });
}
