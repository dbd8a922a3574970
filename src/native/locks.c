/* A parent such as Python's subprocess closes the job's descriptors for its child. The keeper still
 * has them, but it may be killed. So the child takes the same shared locks again.
 *
 * The note is "DESCRIPTOR TOKENS RANGES DIRECTORY". The two lists have START+LENGTH for each range,
 * with commas between. Claim.note_for_children writes it. */
#include "locks.h"

#include "libc.h"

static long number_in(Text digits) {
    unsigned long number = 0;
    for (size_t i = 0; i < digits.length; i++) number = 10 * number + (digits.at[i] - '0');
    return (long)number;
}

static struct flock lock_on(Text range, short type) {
    long start = number_in(cut(&range, '+'));
    return (struct flock){.type = type, .start = start, .length = number_in(range)};
}

static bool others_hold(int directory, Text ranges) {
    FOR_EACH_PART (range, ranges, ',') {
        struct flock lock = lock_on(range, F_WRLCK);
        if (fcntl(directory, F_OFD_GETLK, &lock) || lock.type == F_UNLCK) return false;
    }
    return true;
}

static bool take(int directory, Text ranges) {
    FOR_EACH_PART (range, ranges, ',') {
        struct flock lock = lock_on(range, F_RDLCK);
        if (lock.length <= 0 || fcntl(directory, F_OFD_SETLK, &lock)) return false;
    }
    return true;
}

void join_the_job(Text note) {
    int descriptor = (int)number_in(cut(&note, ' '));
    Text tokens = cut(&note, ' '), ranges = cut(&note, ' ');
    if (!note.at || fcntl(descriptor, F_GETFD) >= 0) return;
    int directory = open(note.at, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (directory < 0) return;
    /* If the job's tokens still stand once the ranges are taken, no other job has come between. */
    if (others_hold(directory, tokens) && take(directory, ranges) &&
        others_hold(directory, tokens) && take(directory, tokens))
        fcntl(directory, F_DUPFD, descriptor);
    close(directory);
}
