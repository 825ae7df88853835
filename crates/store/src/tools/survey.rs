//! Replays a journal as start-up does, but notes damage and goes on, and then reads its messages.

use ferrymq_jms::Formats;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::ops::Range;
use std::sync::Arc;

use ferrymq_jms::{Kind, Message};

use super::report::{Damage, Report, title};
use super::rubble::{self, Piece};
use super::salvage::Salvage;
use super::{Error, JournalLocation, Place, Queue, progress};
use crate::ledger::{Item, Ledger, Location};
use crate::recovery::{Entry, MISSING, Stop, replay};
use crate::segment::{BATCH_HEADER_SIZE, BLOCK, Header, Salt};
use crate::shelf::{Segment, SegmentSet};
use crate::statement::CheckpointRecord;
use crate::storage::{SegmentId, SyncedOffset};
use crate::{self as store, DeliveryCounts, message};

const CUT_SHORT: &str = "the segment is cut short";

/// What a journal holds.
pub(super) struct Survey {
    source: Source,
    ledger: Ledger,
    report: Report,
}

struct Source {
    formats: Formats,
    /// Has each segment that has a file.
    shelf: SegmentSet,
    /// For the same segments, their headers or what is wrong with them.
    headers: BTreeMap<SegmentId, Result<Header, &'static str>>,
    reach: Option<SyncedOffset>,
}

impl Survey {
    pub(super) fn take(home: &dyn JournalLocation, formats: Formats) -> Result<Self, Error> {
        let source = Source::open(home, formats)?;
        let (mut salvage, mut report) = (Salvage::default(), Report::default());
        source.replay(source.start()?, &mut salvage, &mut report)?;
        if salvage.lacks_part_of_checkpoint() {
            let mut history = Salvage::from_the_middle();
            source.replay(source.ids().start, &mut history, &mut Report::default())?;
            salvage.fill_from(history, |item| source.headers.contains_key(&item.location.segment));
        }
        let (ledger, named) = salvage.finish(|item| {
            let message = source.message(item.location).ok().flatten();
            message.is_some_and(|message| message.metadata().destination.kind() == Kind::Topic)
        });
        ledger.live_segments().for_each(|id| source.inspect(id, &mut report));
        let accounts = named.iter().map(|id| (*id, &ledger.accounts[id]));
        report.found = accounts.map(|(id, it)| (title(id, &it.definition), it.len())).collect();
        report.totals.queues = ledger.accounts.len() as u64;
        Ok(Self { source, ledger, report })
    }

    /// No message id has a later epoch.
    pub(super) fn epoch(&self) -> u64 {
        self.source.headers.values().flatten().map(|header| header.epoch).max().unwrap_or(0)
    }

    /// Returns whether damage may have taken a users marker that the newest whole header repeats.
    pub(super) fn may_have_lost_users_marker(&self) -> bool {
        let newest = self.source.headers.values().flatten().next_back();
        self.report.has_damage() && newest.is_some_and(|header| header.has_users)
    }

    pub(super) fn queues(&self) -> impl Iterator<Item = Queue> {
        self.ledger.accounts.iter().map(|(&id, account)| Queue {
            id,
            definition: account.definition.clone(),
            mark: account.mark,
            orders: account.orders,
            duplicates: account.duplicates.clone(),
        })
    }

    /// Shows `visit` each whole message, in the order of every queue, and reports the others.
    /// Queues are merged by location, so the disk is read forwards and a fan-out is read once.
    pub(super) fn walk(
        &mut self,
        doing: &'static str,
        mut visit: impl FnMut(Message, Vec<Place>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let Self { source, ledger, report } = self;
        let progress = progress(doing, Some(ledger.live_bytes()));
        let accounts = ledger.accounts.iter();
        let mut queues: Vec<_> =
            accounts.map(|(id, it)| (*id, it.items_from(0).peekable())).collect();
        let head = |index, next: Option<&(_, Item)>| Some(Reverse((next?.1.location, index)));
        let heads = queues.iter_mut().enumerate().filter_map(|(at, (_, it))| head(at, it.peek()));
        let mut heads: BinaryHeap<_> = heads.collect();
        while let Some(&Reverse((location, _))) = heads.peek() {
            let mut places = Vec::new();
            while let Some(&Reverse((next, index))) = heads.peek()
                && next == location
            {
                heads.pop();
                let (queue, items) = &mut queues[index];
                let (number, item) = items.next().expect("it was peeked at");
                let DeliveryCounts { redeliveries, failures } = item.summary.attempts;
                let due = item.summary.deliver_at.is_none();
                places.push(Place { queue: *queue, number, redeliveries, failures, due });
                heads.extend(head(index, items.peek()));
            }
            progress.inc(u64::from(location.size) * places.len() as u64);
            if let Some(message) = source.message(location)? {
                report.totals.messages += places.len() as u64;
                let is_delayed = message.headers().deliver_at.is_some();
                places.iter_mut().for_each(|place| place.due &= is_delayed);
                visit(message, places)?;
            } else {
                let damage = source.blame(location, report);
                for Place { queue, number, .. } in places {
                    damage.lose(title(queue, &ledger.accounts[&queue].definition), number);
                }
            }
        }
        Ok(())
    }

    pub(super) fn into_report(mut self) -> Report {
        self.report.name_files(&*self.source.shelf.storage);
        self.report
    }
}

impl Source {
    fn open(home: &dyn JournalLocation, formats: Formats) -> Result<Self, Error> {
        let no_journal = || Error::NoJournal(home.to_string());
        let storage = home.snapshot()?.ok_or_else(no_journal)?;
        if storage.segments()?.is_empty() {
            // A journal that has lost all its segments is damaged, not absent.
            let damage =
                |lost: crate::SyncedOffset| storage.damage(lost.segment, 0, MISSING).into();
            return Err(storage.reach()?.map_or_else(no_journal, damage));
        }
        let (mut shelf, mut headers) =
            (SegmentSet { storage, segments: BTreeMap::new() }, BTreeMap::new());
        for id in shelf.storage.segments()? {
            let header = rubble::header(&*shelf.storage, id)?;
            let salt = match header {
                Ok(header) => header.salt,
                Err(_) => rubble::salt(&shelf.storage.read(id, 0..u64::MAX)?).unwrap_or(Salt(0)),
            };
            shelf.segments.insert(id, Segment { salt, size: shelf.storage.size(id)? });
            headers.insert(id, header);
        }
        Ok(Self { formats, reach: shelf.storage.reach()?, shelf, headers })
    }

    fn ids(&self) -> Range<SegmentId> {
        let mut ids = self.headers.keys().copied();
        let oldest = ids.next().expect("there is a journal");
        let newest = ids.next_back().max(self.reach.map(|reach| reach.segment));
        oldest..newest.unwrap_or(0).max(oldest).saturating_add(1)
    }

    fn header(&self, id: SegmentId) -> Option<Header> {
        self.headers.get(&id)?.ok()
    }

    /// Where replay starts. If the newest header cannot say, an older one is right for as long as
    /// all its segments are there, and they go only when the latest checkpoint is complete.
    fn start(&self) -> Result<SegmentId, Error> {
        let ids = self.ids();
        if let Some(last) = self.headers.values().flatten().next_back()
            && (last.id + 1 == ids.end
                || (last.replay_from..ids.end).all(|id| self.headers.contains_key(&id)))
        {
            return Ok(last.replay_from);
        }
        for (&id, segment) in self.shelf.segments.iter().rev() {
            let bytes = self.shelf.storage.read(id, 0..2 * BLOCK as u64)?;
            let first = segment.salt.frame(&bytes, BLOCK + BATCH_HEADER_SIZE);
            let first = first.and_then(|frame| Entry::read(id, &frame));
            if let Some(Entry::CheckpointRecord(CheckpointRecord::NextQueue(_))) = first {
                return Ok(id);
            }
        }
        Ok(ids.start)
    }

    fn replay(
        &self,
        first: SegmentId,
        salvage: &mut Salvage,
        report: &mut Report,
    ) -> Result<(), Error> {
        // A checkpoint is one batch, or else ends with the segment before the first that names it.
        let naming = self.headers.values().flatten().find(|header| header.replay_from >= first);
        let checkpoint_end = naming.map_or((SegmentId::MAX, 0), |header| match header.id {
            id if id == first => (id, BLOCK + 1),
            id => (id, 0),
        });
        let size = self.shelf.segments.range(first..).map(|(_, segment)| segment.size).sum();
        let progress = progress("replaying", Some(size));
        for id in first..self.ids().end {
            self.inspect(id, report);
            let in_checkpoint = |batch| (id, batch) < checkpoint_end;
            if let Some(segment) = self.shelf.segments.get(&id) {
                self.replay_segment(id, in_checkpoint, salvage, report)?;
                progress.inc(segment.size);
            } else {
                report.damage(id, 0..u64::MAX, MISSING).has_notes = true;
                salvage.lose_notes(in_checkpoint(BLOCK));
            }
        }
        Ok(())
    }

    fn replay_segment(
        &self,
        id: SegmentId,
        in_checkpoint: impl Fn(usize) -> bool,
        salvage: &mut Salvage,
        report: &mut Report,
    ) -> Result<(), store::Error> {
        let (storage, salt) = (&*self.shelf.storage, self.shelf.segments[&id].salt);
        let vouched = self.header(id + 1).map(|next| next.previous_end);
        let bytes = storage.read(id, 0..vouched.unwrap_or(u64::MAX))?;
        let confirmed = vouched.or_else(|| self.reach?.within(id));
        let (size, mut from) = (bytes.len().max(confirmed.unwrap_or(0) as usize), BLOCK);
        loop {
            let batch = match replay(id, salt, &bytes, from, confirmed, |it| salvage.apply(it)) {
                Stop::End(_) => return Ok(()),
                Stop::Unreadable(offset) => return Err(Stop::unreadable(storage, id, offset)),
                Stop::Torn(tail) if id + 1 == self.ids().end && storage.can_tear() => {
                    report.torn_tail = Some((storage.describe(id), tail.start));
                    return Ok(());
                }
                // The header that would say whether it was confirmed is lost.
                Stop::Torn(Range { start, .. }) | Stop::Damage(start) => start,
            };
            let rubble = rubble::sift(salt, &bytes, batch, size);
            if rubble.is_headless && batch < bytes.len() {
                let header = batch as u64..(batch + BATCH_HEADER_SIZE) as u64;
                report.damage(id, header, "a batch's header fails its checksum");
            }
            salvage.begin_damaged_batch();
            for piece in rubble.pieces {
                let (gap, has_notes) = match piece {
                    Piece::Whole(frame) => {
                        let unreadable = || Stop::unreadable(storage, id, frame.span.start);
                        salvage.apply(Entry::read(id, &frame).ok_or_else(unreadable)?);
                        continue;
                    }
                    Piece::LostMessage(gap) => (gap, false),
                    Piece::Lost(gap) => (gap, true),
                };
                let offset = gap.start.min(bytes.len()) as u64;
                let damage = match gap.end > bytes.len() {
                    true => report.damage_around(id, offset..u64::MAX, CUT_SHORT),
                    false => report.damage(id, offset..gap.end as u64, "a frame is not whole"),
                };
                damage.has_notes |= has_notes;
                if has_notes {
                    salvage.lose_notes(in_checkpoint(batch));
                }
                salvage.lose_message(Location { segment: id, offset, size: 1 });
            }
            salvage.end_damaged_batch();
            from = rubble.next;
        }
    }

    /// Reports a segment that start-up would not get past.
    fn inspect(&self, id: SegmentId, report: &mut Report) {
        match self.headers.get(&id) {
            None => _ = report.damage(id, 0..u64::MAX, MISSING),
            Some(Err(what)) => _ = report.damage(id, 0..1, what),
            Some(Ok(_)) => {}
        }
    }

    /// The message at `location`, if it is whole.
    fn message(&self, location: Location) -> Result<Option<Message>, Error> {
        if !self.shelf.segments.contains_key(&location.segment) {
            return Ok(None);
        }
        let mut decoded = None;
        let read = self.shelf.read(vec![(location, ())], |_, (), payload| {
            decoded = message::decode(payload, self.formats);
            Ok(())
        });
        match read {
            Ok(()) | Err(store::Error::Damaged { .. }) => {
                Ok(decoded
                    .map(|(incoming, metadata)| Message::new(incoming, metadata, Arc::new(()))))
            }
            Err(error) => Err(error.into()),
        }
    }

    /// The damage that costs the message at `location`.
    fn blame<'a>(&self, at: Location, report: &'a mut Report) -> &'a mut Damage {
        match self.shelf.segments.get(&at.segment) {
            Some(segment) if at.end() > segment.size => {
                report.damage_around(at.segment, at.offset.min(segment.size)..u64::MAX, CUT_SHORT)
            }
            _ => report.damage_around(at.segment, at.offset..at.end(), "a message is not whole"),
        }
    }
}
