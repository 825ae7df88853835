package ferrymq;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import jakarta.jms.JMSException;
import jakarta.jms.Queue;
import jakarta.jms.XASession;
import java.util.List;
import javax.transaction.xa.XAException;
import javax.transaction.xa.XAResource;
import javax.transaction.xa.Xid;
import org.apache.activemq.ActiveMQSession;
import org.apache.activemq.ActiveMQXAConnectionFactory;
import org.apache.activemq.command.ActiveMQQueue;
import org.apache.activemq.command.XATransactionId;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.function.Executable;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/** Tests XA through the client's {@link XAResource}. */
class XaTest extends OpenWireTest {
  private final Queue out = new ActiveMQQueue("out");
  private final Xid xid = xid("one");

  @ParameterizedTest
  @ValueSource(booleans = {true, false})
  void aPreparedBranchSurvivesACrashAndIsEndedFromAnotherConnection(boolean commits)
      throws Exception {
    send(queue, "in");
    assertEquals(XAResource.XA_OK, forward(xaSession()).prepare(xid));
    crash();
    expectQueued(queue);
    expectQueued(out);

    var resource = xaSession().getXAResource();
    assertArrayEquals(new Xid[] {xid}, resource.recover(XAResource.TMSTARTRSCAN));
    if (commits) {
      resource.commit(xid, false);
    } else {
      resource.rollback(xid);
    }
    crash();
    assertEquals(0, xaSession().getXAResource().recover(XAResource.TMSTARTRSCAN).length);
    assertEquals(commits ? List.of() : List.of("in"), browse(queue));
    assertEquals(commits ? List.of("result") : List.of(), browse(out));
  }

  @Test
  void aBranchCommitsInOnePhase() throws Exception {
    send(queue, "in");
    forward(xaSession()).commit(xid, true);
    crash();
    expectQueued(queue);
    expectQueued(out, "result");
  }

  @Test
  void afterARollbackTheSameConsumerGetsTheMessageOnceMore() throws Exception {
    send(queue, "in", "next");
    var xa = xaSession(QUICK_RETRIES);
    var resource = xa.getXAResource();
    var consumer = xa.createConsumer(queue);
    resource.start(xid, XAResource.TMNOFLAGS);
    expect(consumer, "in");
    resource.end(xid, XAResource.TMSUCCESS);
    resource.prepare(xid);
    resource.rollback(xid);

    resource.start(xid("two"), XAResource.TMNOFLAGS);
    expectDelivery(consumer, "in", 2);
    expectDelivery(consumer, "next", 1);
    resource.end(xid("two"), XAResource.TMSUCCESS);
    resource.commit(xid("two"), true);
    crash();
    expectQueued(queue);
  }

  @Test
  void twoConnectionsJoinOneBranch() throws Exception {
    XASession first = xaSession(), second = xaSession();
    assertTrue(first.getXAResource().isSameRM(second.getXAResource()));
    first.getXAResource().start(xid, XAResource.TMNOFLAGS);
    send(first, out, "first");
    first.getXAResource().end(xid, XAResource.TMSUCCESS);
    second.getXAResource().start(xid, XAResource.TMJOIN);
    send(second, out, "second");
    second.getXAResource().end(xid, XAResource.TMSUCCESS);
    first.getXAResource().prepare(xid);
    expectQueued(out);
    first.getXAResource().commit(xid, false);
    expectQueued(out, "first", "second");
  }

  @Test
  void anEmptyBranchIsReadOnlyAndAnUnknownOneIsNota() throws Exception {
    var resource = xaSession().getXAResource();
    resource.start(xid, XAResource.TMNOFLAGS);
    resource.end(xid, XAResource.TMSUCCESS);
    assertEquals(XAResource.XA_RDONLY, resource.prepare(xid));
    assertCode(XAException.XAER_NOTA, () -> resource.commit(xid, false));
    assertCode(XAException.XAER_NOTA, () -> resource.rollback(xid("never")));
  }

  @Test
  void aBranchThatIsNotPreparedEndsWithItsConnection() throws Exception {
    send(queue, "in");
    var xa = xaSession();
    forward(xa);
    ((ActiveMQSession) xa).getConnection().getTransport().stop();
    expectDelivery(session.createConsumer(queue), "in", 2);
    assertCode(XAException.XAER_NOTA, () -> xaSession().getXAResource().prepare(xid));
    expectQueued(out);
  }

  @Test
  void aBranchCannotCommitWithoutThePartOfAConnectionThatHasClosed() throws Exception {
    send(queue, "in");
    XASession staying = xaSession(), leaving = xaSession();
    forward(leaving);
    ((ActiveMQSession) leaving).getConnection().getTransport().stop();
    expect(session.createConsumer(queue), "in");
    staying.getXAResource().start(xid, XAResource.TMJOIN);
    send(staying, out, "half");
    staying.getXAResource().end(xid, XAResource.TMSUCCESS);
    assertCode(XAException.XA_RBROLLBACK, () -> staying.getXAResource().prepare(xid));
    expectQueued(out);
  }

  @Test
  void aRefusedSendMakesThePrepareFail() throws Exception {
    configure("[limits]\nmessage_size = 10000\n");
    var xa = xaSession();
    xa.getXAResource().start(xid, XAResource.TMNOFLAGS);
    send(xa, out, "small", "x".repeat(20_000));
    xa.getXAResource().end(xid, XAResource.TMSUCCESS);
    assertCode(XAException.XA_RBROLLBACK, () -> xa.getXAResource().prepare(xid));
    expectQueued(out);
  }

  @Test
  void aFailoverClientCommitsAfterACrash() throws Exception {
    send(queue, "in");
    var factory = new ActiveMQXAConnectionFactory("failover:(" + url() + ")?maxReconnectDelay=50");
    var resource = forward(start(factory.createXAConnection()).createXASession());
    resource.prepare(xid);
    crash();
    resource.commit(xid, false);
    expectQueued(queue);
    expectQueued(out, "result");
  }

  @Test
  void anotherUserCanNeitherSeeNorEndABranch() throws Exception {
    send(queue, "in");
    for (var user : List.of("ann", "bob")) {
      broker.addUser(user, "secret", "--send", ">", "--consume", ">");
    }
    var ann = forward(xaSession("jms.userName=ann&jms.password=secret"));
    ann.prepare(xid);
    var bob = xaSession("jms.userName=bob&jms.password=secret").getXAResource();
    assertFalse(bob.isSameRM(ann));
    assertEquals(0, bob.recover(XAResource.TMSTARTRSCAN).length);
    assertCode(XAException.XAER_RMFAIL, () -> bob.rollback(xid));
    ann.commit(xid, false);
  }

  private XASession xaSession(String... options) throws JMSException {
    return start(new ActiveMQXAConnectionFactory(url(options)).createXAConnection()).createXASession();
  }

  /** Consumes "in" and sends "result" in the branch, and ends the work in it. */
  private XAResource forward(XASession xa) throws Exception {
    xa.getXAResource().start(xid, XAResource.TMNOFLAGS);
    expect(xa.createConsumer(queue), "in");
    send(xa, out, "result");
    xa.getXAResource().end(xid, XAResource.TMSUCCESS);
    return xa.getXAResource();
  }

  private static void assertCode(int code, Executable attempt) {
    assertEquals(code, assertThrows(XAException.class, attempt).errorCode);
  }

  private static Xid xid(String global) {
    var xid = new XATransactionId();
    xid.setFormatId(7);
    xid.setGlobalTransactionId(global.getBytes(UTF_8));
    xid.setBranchQualifier(new byte[] {0, -1});
    return xid;
  }
}
