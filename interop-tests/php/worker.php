<?php
// Answers one request and then resumes a durable subscription, with PHP's `stomp` extension.
// Usage: php worker.php PORT

function connect(string $port): Stomp
{
    $stomp = new Stomp("tcp://127.0.0.1:$port", "", "", ["client-id" => "php"]);
    $stomp->setReadTimeout(20);
    return $stomp;
}

function check(Stomp $stomp, mixed $result): mixed
{
    return $result ?: throw new RuntimeException("the call failed: {$stomp->error()}");
}

$stomp = connect($argv[1]);
check($stomp, $stomp->subscribe("/queue/requests"));
$request = check($stomp, $stomp->readFrame());
foreach (["abort", "commit"] as $ending) {
    check($stomp, $stomp->begin($ending));
    $headers = [
        "correlation-id" => $request->headers["correlation-id"],
        "class" => 'Shop\Order',
        "word" => "d\xe9j\xe0",
        "ending" => $ending,
        "persistent" => (string) true,
        "transaction" => $ending,
    ];
    check($stomp, $stomp->send($request->headers["reply-to"], $request->body, $headers));
    check($stomp, $stomp->ack($request, ["transaction" => $ending]));
    check($stomp, $stomp->$ending($ending));
}

$durable = ["activemq.subscriptionName" => "news"];
check($stomp, $stomp->subscribe("/topic/news", $durable));
check($stomp, $stomp->unsubscribe("/topic/news"));
check($stomp, $stomp->send("/topic/news", "kept", ["receipt" => "sent"]));

check($stomp, $stomp->subscribe("/topic/news", $durable));
echo check($stomp, $stomp->readFrame())->body, "\n";
