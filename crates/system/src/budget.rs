//! Budgets: limited resources, such as memory or disk space, that many holders share.
//!
//! Whatever holds a part of a budget has a [`Permit`] for it. Two rules decide who gets more:
//!
//! - Holders that find no room wait in line, and are served in order.
//! - The last sixteenth of a budget is a reserve. A holder may draw on it, even past the line, only
//!   up to its *fair share*, which is a fraction of what is still free. A holder that needs little
//!   therefore never waits behind those that take much.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;
use parking_lot::Mutex;

/// The reserve is the limit divided by this.
const RESERVE_DIVISOR: usize = 16;

/// A fair share is the free space divided by this.
const SHARE_DIVISOR: usize = 64;

/// How much more than a small size [`Permit::track`] may cover.
const TRACKING_SLACK: usize = 2 << 10;

/// A number of bytes that permits count against.
pub struct Budget {
    limit: AtomicUsize,
    /// Every thread changes this, so it has a cache line apart from the fields that are only read.
    used: CachePadded<AtomicUsize>,
    /// A request for more than this is granted once this much is free.
    max_awaited: AtomicUsize,
    /// Whether a request that could be granted under the current limit is waiting.
    is_contended: AtomicBool,
    line: Mutex<Line>,
}

/// The requests that wait, and those that were granted and not yet collected, by ticket.
#[derive(Default)]
struct Line {
    next_ticket: u64,
    waiting: BTreeMap<u64, Waiter>,
    granted: BTreeMap<u64, usize>,
}

struct Waiter {
    bytes: RangeInclusive<usize>,
    since: Instant,
    waker: Option<Waker>,
}

/// A part of a budget, which is given back when the permit is dropped.
pub struct Permit {
    budget: Arc<Budget>,
    bytes: AtomicUsize,
}

/// A place in a budget's line, which is given up when the request is dropped.
pub struct Request {
    budget: Arc<Budget>,
    ticket: u64,
}

impl Budget {
    /// Creates a budget of `limit` bytes.
    pub fn new(limit: usize) -> Arc<Self> {
        Self::with_max_awaited(limit, usize::MAX)
    }

    /// Creates a budget that grants even a request which exceeds it, once `max_awaited` bytes are
    /// free. That suits memory for a stored message, which must be delivered whatever its size.
    pub fn with_max_awaited(limit: usize, max_awaited: usize) -> Arc<Self> {
        let (used, is_contended, line) = Default::default();
        Arc::new(Self {
            limit: limit.into(),
            used,
            max_awaited: max_awaited.into(),
            is_contended,
            line,
        })
    }

    /// Returns the size of the budget.
    #[inline]
    pub fn limit(&self) -> usize {
        self.limit.load(SeqCst)
    }

    /// Changes the size of the budget.
    pub fn set_limit(&self, limit: usize) {
        if self.limit.swap(limit, SeqCst) != limit {
            self.serve_line();
        }
    }

    /// Changes both sizes of a budget that was created by [`Self::with_max_awaited`].
    pub fn set_limit_and_max_awaited(&self, limit: usize, max_awaited: usize) {
        self.max_awaited.store(max_awaited, SeqCst);
        self.set_limit(limit);
    }

    /// Returns the total of all permits. It can exceed the limit, because [`Self::charge`] never
    /// fails.
    #[inline]
    pub fn used(&self) -> usize {
        self.used.load(SeqCst)
    }

    /// Returns the part of the limit that is not in use, including the reserve.
    #[inline]
    pub fn free(&self) -> usize {
        self.limit().saturating_sub(self.used())
    }

    /// Returns how many bytes any holder may take now. It is zero while others wait in line.
    #[inline]
    pub fn available(&self) -> usize {
        if self.is_contended() { 0 } else { self.unreserved(self.used()) }
    }

    /// Returns how many bytes a holder may have in all and still draw on the reserve.
    #[inline]
    pub fn fair_share(&self) -> usize {
        self.share_at(self.used())
    }

    /// Returns the [fair share](Self::fair_share) if `used` bytes were in use.
    #[inline]
    pub fn share_at(&self, used: usize) -> usize {
        self.limit().saturating_sub(used) / SHARE_DIVISOR
    }

    /// Returns whether a request that the limit could cover is waiting in line.
    #[inline]
    pub fn is_contended(&self) -> bool {
        self.is_contended.load(SeqCst)
    }

    /// Returns how many more bytes a holder that has `held` bytes may take now.
    #[inline]
    pub fn allowance(&self, held: usize) -> usize {
        self.available().max(self.fair_share().saturating_sub(held))
    }

    /// Returns whether at least half of the reserve is free.
    pub fn has_reserve(&self) -> bool {
        self.free() > self.limit() / RESERVE_DIVISOR / 2
    }

    /// Returns for how long the first request in line has been waiting.
    pub fn longest_wait(&self) -> Duration {
        let line = self.line.lock();
        line.waiting.first_key_value().map_or(Duration::ZERO, |(_, first)| first.since.elapsed())
    }

    /// Counts bytes that are in use already, even if they exceed the budget.
    #[inline]
    pub fn charge(self: &Arc<Self>, bytes: usize) -> Permit {
        let permit = self.permit_for(0);
        permit.add(bytes);
        permit
    }

    /// Takes as many of `bytes` as the [allowance](Self::allowance) of a holder with `held` bytes
    /// permits, or nothing if that is less than the start of the range.
    pub fn try_acquire(
        self: &Arc<Self>,
        bytes: RangeInclusive<usize>,
        held: usize,
    ) -> Option<Permit> {
        let taken = self.take(&bytes, |used| {
            let share = self.share_at(used).saturating_sub(held);
            if self.is_contended() { share } else { self.unreserved(used).max(share) }
        });
        taken.map(|bytes| self.permit_for(bytes))
    }

    /// Joins the line. The request is granted, with as many of `bytes` as are free, when all
    /// earlier requests have been and the start of the range is free.
    pub fn request(self: &Arc<Self>, bytes: RangeInclusive<usize>) -> Request {
        let mut line = self.line.lock();
        let ticket = line.next_ticket;
        line.next_ticket += 1;
        line.waiting.insert(ticket, Waiter { bytes, since: Instant::now(), waker: None });
        drop(line);
        self.serve_line();
        Request { budget: Arc::clone(self), ticket }
    }

    /// Takes `bytes` at once if a holder of nothing may, and otherwise after waiting in line.
    pub async fn acquire(self: &Arc<Self>, bytes: usize) -> Permit {
        if let Some(permit) = self.try_acquire(bytes..=bytes, 0) {
            return permit;
        }
        let request = self.request(bytes..=bytes);
        std::future::poll_fn(|task| request.poll_granted(task.waker())).await;
        request.take().expect("a request that was granted has a permit")
    }

    fn permit_for(self: &Arc<Self>, bytes: usize) -> Permit {
        Permit { budget: Arc::clone(self), bytes: bytes.into() }
    }

    /// Returns the free space outside the reserve if `used` bytes were in use.
    #[inline]
    pub fn unreserved(&self, used: usize) -> usize {
        let limit = self.limit();
        (limit - limit / RESERVE_DIVISOR).saturating_sub(used)
    }

    /// Adds to the bytes in use if `room`, given their current number, suffices. Returns how many.
    fn take(&self, bytes: &RangeInclusive<usize>, room: impl Fn(usize) -> usize) -> Option<usize> {
        let mut taken = 0;
        let add = |used: usize| {
            let room = room(used);
            taken = room.min(*bytes.end()).max(*bytes.start());
            (room >= self.max_awaited.load(Relaxed).min(*bytes.start())).then_some(used + taken)
        };
        self.used.fetch_update(SeqCst, SeqCst, add).ok().map(|_| taken)
    }

    #[inline]
    fn release(&self, bytes: usize) {
        if bytes > 0 {
            self.used.fetch_sub(bytes, SeqCst);
            if self.is_contended() {
                self.serve_line();
            }
        }
    }

    /// Grants waiting requests in order. One that the limit could never cover blocks no other.
    #[cold]
    fn serve_line(&self) {
        let mut guard = self.line.lock();
        let Line { waiting, granted, .. } = &mut *guard;
        // The flag is set before `used` is read, so that a concurrent release either is seen here
        // or sees the flag.
        self.is_contended.store(!waiting.is_empty(), SeqCst);
        let (mut served, mut is_blocked) = (Vec::new(), false);
        for (&ticket, Waiter { bytes, .. }) in waiting.iter() {
            if let Some(taken) = self.take(bytes, |used| self.unreserved(used)) {
                granted.insert(*served.push_mut(ticket), taken);
            } else if self.max_awaited.load(Relaxed).min(*bytes.start()) <= self.unreserved(0) {
                is_blocked = true;
                break;
            }
        }
        let wakers: Vec<_> =
            served.iter().filter_map(|ticket| waiting.remove(ticket)?.waker).collect();
        self.is_contended.store(is_blocked, SeqCst);
        drop(guard);
        wakers.into_iter().for_each(Waker::wake);
    }
}

impl Permit {
    /// Returns the budget that the permit counts against.
    #[inline]
    pub fn budget(&self) -> &Arc<Budget> {
        &self.budget
    }

    /// Returns the number of bytes that the permit covers.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    /// Adds `bytes` to the permit, even if that exceeds the budget.
    #[inline]
    pub fn add(&self, bytes: usize) {
        if bytes > 0 {
            self.bytes.fetch_add(bytes, Relaxed);
            self.budget.used.fetch_add(bytes, SeqCst);
        }
    }

    /// Makes the permit cover exactly `bytes`, even if that exceeds the budget.
    #[inline]
    pub fn resize(&mut self, bytes: usize) {
        match std::mem::replace(self.bytes.get_mut(), bytes) {
            before if before < bytes => _ = self.budget.used.fetch_add(bytes - before, SeqCst),
            before => self.budget.release(before - bytes),
        }
    }

    /// Follows a size that changes often. The permit always covers it, and may cover a little more,
    /// so that small changes do not make threads contend for the budget.
    #[inline]
    pub fn track(&mut self, size: usize) {
        if !(size..=size + size / 32 + TRACKING_SLACK).contains(self.bytes.get_mut()) {
            self.resize(size);
        }
    }

    /// Moves up to `bytes` of this permit to a new one.
    pub fn split(&mut self, bytes: usize) -> Self {
        let moved = bytes.min(self.bytes());
        *self.bytes.get_mut() -= moved;
        self.budget.permit_for(moved)
    }

    /// Takes over the bytes of another permit of the same budget.
    pub fn merge(&mut self, mut other: Self) {
        assert!(Arc::ptr_eq(&self.budget, &other.budget), "merged permits have the same budget");
        *self.bytes.get_mut() += std::mem::take(other.bytes.get_mut());
    }
}

impl Drop for Permit {
    #[inline]
    fn drop(&mut self) {
        self.budget.release(*self.bytes.get_mut());
    }
}

impl Request {
    /// Returns the permit if the request has been granted. It does so only once.
    pub fn take(&self) -> Option<Permit> {
        let bytes = self.budget.line.lock().granted.remove(&self.ticket)?;
        Some(self.budget.permit_for(bytes))
    }

    /// Returns `Ready` once the request has been granted.
    pub fn poll_granted(&self, waker: &Waker) -> Poll<()> {
        match self.budget.line.lock().waiting.get_mut(&self.ticket) {
            Some(waiter) => waiter.waker = Some(waker.clone()),
            None => return Poll::Ready(()),
        }
        Poll::Pending
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        let mut line = self.budget.line.lock();
        let (waiter, granted) =
            (line.waiting.remove(&self.ticket), line.granted.remove(&self.ticket));
        drop(line);
        self.budget.release(granted.unwrap_or(0));
        if waiter.is_some() {
            self.budget.serve_line();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_are_granted_in_order_and_a_newcomer_cannot_overtake_them() {
        let budget = Budget::new(16_000);
        let mut held = budget.charge(15_000);
        let [first, second] = [8000, 1000].map(|bytes| budget.request(bytes..=bytes));
        held.resize(10_000);
        assert!(first.take().is_none() && second.take().is_none());
        assert!(budget.try_acquire(1000..=1000, 0).is_none());
        held.resize(7000);
        let permit = first.take().unwrap();
        assert!(second.take().is_none());
        drop((held, permit));
        assert_eq!(second.take().unwrap().bytes(), 1000);
        assert_eq!(budget.used(), 0);
    }

    #[test]
    fn only_a_small_holder_draws_on_the_reserve() {
        let budget = Budget::new(16 << 20);
        let greedy = budget.try_acquire(1..=usize::MAX, 0).unwrap();
        assert_eq!(greedy.bytes(), 15 << 20);
        let _waiting = budget.request(1 << 20..=1 << 20);
        assert!(budget.try_acquire(1..=1, greedy.bytes()).is_none());
        assert_eq!(budget.try_acquire(1..=usize::MAX, 1 << 10).unwrap().bytes(), 15 << 10);
    }

    #[test]
    fn a_request_that_is_dropped_or_cannot_fit_blocks_nobody() {
        let budget = Budget::new(1600);
        let held = budget.charge(1000);
        let too_large = budget.request(2000..=2000);
        assert_eq!(budget.available(), 500);
        let [blocking, small] = [1000, 400].map(|bytes| budget.request(bytes..=bytes));
        assert!(small.take().is_none());
        drop(blocking);
        assert!(small.poll_granted(Waker::noop()).is_ready());
        drop((small, held));
        budget.set_limit(3200);
        assert_eq!(too_large.take().unwrap().bytes(), 2000);
        assert_eq!(budget.used(), 0);
    }

    #[test]
    fn requests_that_exceed_the_budget_are_granted_one_at_a_time() {
        let budget = Budget::with_max_awaited(1000, 400);
        let [first, second] = [(); 2].map(|()| budget.request(5000..=5000));
        let permit = first.take().unwrap();
        assert!(second.take().is_none());
        drop(permit);
        assert_eq!(second.take().unwrap().bytes(), 5000);
    }

    #[test]
    fn concurrent_holders_never_exceed_the_limit_and_all_finish() {
        let budget = Budget::new(1000);
        let runtime = tokio::runtime::Builder::new_multi_thread().build().unwrap();
        let hold = |size: usize| {
            let budget = Arc::clone(&budget);
            runtime.spawn(async move {
                for _ in 0..500 {
                    let _permit = budget.acquire(size).await;
                    assert!(budget.used() <= 1000);
                    tokio::task::yield_now().await;
                }
            })
        };
        for holder in [900, 5, 300, 600, 450, 10].map(hold) {
            runtime.block_on(holder).unwrap();
        }
        assert_eq!(budget.used(), 0);
    }
}
